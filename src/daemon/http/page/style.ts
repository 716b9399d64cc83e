export const ICON = `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32">
<rect width="32" height="32" rx="8" fill="#4263eb"/>
<path d="M16 9 8.5 22h15z" fill="none" stroke="#fff" stroke-width="1.6" opacity=".7"/>
<g fill="#fff"><circle cx="16" cy="9" r="3.2"/><circle cx="8.5" cy="22" r="3.2"/><circle cx="23.5" cy="22" r="3.2"/></g>
</svg>
`

export const STYLE = `
:root {
  color-scheme: light dark;
  --page: #f5f6f9; --card: #fff; --rule: #e3e6ed; --text: #1a1f2c; --quiet: #626b7f;
  --accent: #4263eb; --pale: #dde4fd; --line: #0b8f8a;
  --good: #17753f; --warn: #935700; --bad: #c02b35; --info: #3552cc;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #0e1117; --card: #171b24; --rule: #282e3b; --text: #e5e8ef; --quiet: #939cb0;
    --accent: #7c96ff; --pale: #273052; --line: #3fd0c9;
    --good: #5bd18b; --warn: #efb454; --bad: #ff8b90; --info: #9db0ff;
  }
}
* { box-sizing: border-box; margin: 0 }
body { background: var(--page); color: var(--text); font: 14px/1.45 system-ui, sans-serif; font-variant-numeric: tabular-nums }
main { max-width: 1160px; margin: auto; padding: 22px 20px; overflow-wrap: anywhere }
code { font: 12.5px ui-monospace, "SF Mono", Menlo, Consolas, monospace }
b, h1, h2 { font-weight: 600 }
h1 { font-size: 20px; letter-spacing: -.01em }
h2 { font-size: 16px }
h3 { padding: 0 18px 4px; font-size: 13px; font-weight: 500 }
a, summary { color: var(--info) }
ul { padding: 0; list-style: none }
:focus-visible { outline: 2px solid var(--accent); outline-offset: 2px; border-radius: 3px }
summary { padding: 9px 18px; border-top: 1px solid var(--rule); cursor: pointer }
.id, time, .state, .unbroken { white-space: nowrap }
.id { font-size: 11.5px }
.peer { display: block; font-size: 11px; white-space: nowrap }
header { display: flex; flex-wrap: wrap; align-items: center; gap: 4px 12px; overflow-wrap: anywhere }
footer, footer nav { display: flex; flex-wrap: wrap; justify-content: space-between; gap: 4px 16px }
footer { margin-top: 14px; color: var(--quiet); font-size: 13px }
#node { margin-bottom: 16px }
.quiet, .aside, .note, dt, dd, th, time { color: var(--quiet) }
.aside { margin-left: auto }
.aside b, dd b { color: var(--text) }
.wrap { white-space: normal; overflow-wrap: anywhere }
.note { padding: 4px 18px 14px }
.card.note { padding: 28px 18px; text-align: center }

.card { margin-top: 14px; background: var(--card); border: 1px solid var(--rule); border-radius: 10px }
.card > header { padding: 14px 18px 10px }
.tiles { margin-top: 14px; display: grid; grid-template-columns: repeat(4, 1fr); gap: 14px }
.tile { margin: 0; padding: 12px 18px }
.tile b { margin-right: 4px; font-size: 22px; white-space: nowrap }
.tile progress { display: block; width: 100%; height: 4px; margin-top: 4px }
dt, th { font-size: 12px; font-weight: 500 }
progress { appearance: none; height: 6px; border: 0; border-radius: 3px; overflow: hidden; background: var(--pale) }
progress::-webkit-progress-bar { background: var(--pale) }
progress::-webkit-progress-value { background: var(--accent) }
progress::-moz-progress-bar { background: var(--accent) }
.activity { padding: 10px 18px; border-top: 1px solid var(--rule); overflow-wrap: anywhere }
.activity progress { width: 96px; margin-right: 8px; vertical-align: middle }

.good { --tone: var(--good) }
.warn, .banner { --tone: var(--warn) }
.bad, #lost { --tone: var(--bad) }
.info { --tone: var(--info) }
.idle { --tone: var(--quiet) }
.pill, .banner { color: var(--tone); background: color-mix(in srgb, var(--tone) 12%, var(--card)) }
.pill { display: inline-block; padding: 1px 9px; border-radius: 10px; font-size: 12.5px }
.banner { margin-bottom: 14px; padding: 10px 18px; border-radius: 10px; overflow-wrap: anywhere }
#lost { position: sticky; top: 0; z-index: 1; margin: 0; border-radius: 0; text-align: center }
#lost:not([hidden]) + main { opacity: .7; --good: var(--quiet) }
.state::before { content: ""; display: inline-block; width: 8px; height: 8px; margin-right: 7px; border-radius: 50%; background: var(--tone) }

#reasons li { display: grid; grid-template-columns: minmax(0, 1fr) fit-content(40%); gap: 1px 16px; padding: 9px 18px; border-top: 1px solid var(--rule); box-shadow: inset 4px 0 var(--tone) }
#reasons .card { overflow: hidden }
.what { font-weight: 600; color: var(--tone) }
.what code { font-weight: 400 }
.when { color: var(--quiet); text-align: right }
.when a { margin-right: 8px }
.why { grid-column: 1 / -1 }
.contributions td:last-child { width: 45% }
.back { margin-top: 14px }
#model-list ul { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(330px, 100%), 1fr)); gap: 8px 18px; padding: 0 18px 14px }
#members td:first-child { width: 1% }
#members .pill { margin: 1px 0 }
.history:not(:empty) { padding-top: 10px; border-top: 1px solid var(--rule) }

table { width: 100%; border-collapse: collapse }
th, .number, #members td:nth-child(2), #problems .pill { white-space: nowrap }
.model td:nth-child(2), #members td:nth-child(3), #members td:nth-child(4) { overflow-wrap: break-word }
th, td { padding: 6px 10px; text-align: left; vertical-align: baseline }
td { border-top: 1px solid var(--rule) }
tr > :first-child { padding-left: 18px }
tr > :last-child { padding-right: 18px }
.number { text-align: right }
#problems td:last-child { width: 100% }
#problems a { display: inline-block; width: max-content; max-width: 14em }
.refused { margin-top: 4px }

.charts { display: grid; grid-template-columns: 1fr 1fr; gap: 12px 36px; padding: 4px 18px 10px }
figure { display: grid; grid-template: auto 116px auto / auto minmax(0, 1fr); gap: 4px 8px; color: var(--quiet); font-size: 12px }
figcaption { grid-column: span 2; display: flex; flex-wrap: wrap; justify-content: space-between; column-gap: 12px; margin-bottom: 8px }
figcaption b { color: var(--text); font-size: 13px; font-weight: 500 }
.x { grid-column: 2; height: 16px; fill: currentColor; text-anchor: middle }
.y { display: flex; justify-content: space-between; flex-direction: column; margin: -.72em 0; text-align: right }
svg { width: 100%; height: 100%; overflow: visible }
svg path { fill: none; vector-effect: non-scaling-stroke; stroke: var(--line); stroke-linecap: round; stroke-linejoin: round }
svg .grid { stroke: var(--rule) }
.line { stroke-width: 1.75 }
.dot { stroke-width: 5 }
.target { fill: transparent }
.sent { fill: var(--accent); background: var(--accent) }
.saved { fill: var(--pale); background: var(--pale) }
.restores { fill: var(--warn); background: var(--warn); opacity: .45 }
.key { display: inline-block; width: 9px; height: 9px; margin: 0 5px 0 8px; border-radius: 2px }
g:hover .dot { stroke-width: 9 }
g:hover .saved { opacity: .55 }

@media (max-width: 900px) {
  thead { display: none }
  table, tbody { display: block }
  tr { display: flex; flex-wrap: wrap; gap: 3px 14px; padding: 9px 18px; border-top: 1px solid var(--rule) }
  tr > td, tr > td:first-child, tr > td:last-child { min-width: 0; padding: 0; border: 0 }
  .contributions td:last-child { width: auto }
  td:empty { display: none }
  .history:not(.contributions) td:first-child, #members td:first-child, #members td:last-child { width: 100% }
  .model td + td::before, #members td:nth-child(4)::before { content: attr(data-label) " "; color: var(--quiet); font-size: 12px }
}
@media (max-width: 760px) {
  main { padding: 14px 10px }
  .tiles { grid-template-columns: repeat(2, minmax(0, 1fr)); gap: 10px }
  .tile { padding: 12px }
  .tile b { display: block; font-size: 19px }
  .unbroken { white-space: normal }
  .charts { grid-template-columns: 1fr }
  .aside { margin-left: 0 }
  #node code { font-size: 11px }
  .peer { font-size: 10.5px; white-space: normal }
  #reasons li { display: flex; flex-direction: column }
  .when { order: 1; text-align: left }
}
`
