// Joins the command's modules, and a worker thread's, into a few files, which replace what tsc made of those two.
// Node takes about a millisecond to find and read a module, and a daemon has hundreds. The library is left in modules,
// so that it shares libp2p with its application.
import { readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { join, relative, sep } from 'node:path'
import { build } from 'rolldown'

/** As deep as the command's own file, so that one path leads from either to the package's top. */
const PARTS = 'src/bundled'
/** Piscina starts threads from files of its own, and the S3 client is large and seldom loaded. */
const LEFT_OUT = [/^piscina$/, /^@aws-sdk\//]

/** @type {import('rolldown').Plugin} */
const keepPlaces = {
  name: 'a module finds the files beside its source',
  transform: {
    filter: { code: 'import.meta.url', id: { exclude: /node_modules/ } },
    handler: (code, id) =>
      code.replaceAll(
        'import.meta.url',
        `new URL('../../../${relative('.', id).replaceAll(sep, '/')}', import.meta.url)`,
      ),
  },
}

/** @type {(name: string) => Promise<string[]>} Gives the files that it took. */
async function bundle(name) {
  const { output } = await build({
    input: { [name]: `dist/${name}.js` },
    platform: 'node',
    external: LEFT_OUT,
    plugins: [keepPlaces],
    output: { dir: 'dist', chunkFileNames: `${PARTS}/[name].js` },
  })
  return output.flatMap((file) => (file.type === 'chunk' ? file.moduleIds : []))
}

/** @type {(folder: string) => string} */
function licenceOf(folder) {
  const read = (/** @type {string} */ file) => readFileSync(join(folder, file), 'utf8')
  const { name, version, license } = JSON.parse(read('package.json'))
  const texts = readdirSync(folder).filter((file) => /^(licen|copying|notice)/i.test(file))
  return [`== ${name} ${version}: ${license}`, ...texts.map(read)].join('\n\n')
}

rmSync(`dist/${PARTS}`, { recursive: true, force: true })
await bundle('src/node/runtime/worker')
const taken = await bundle('src/cli/main')
const packages = new Set(taken.flatMap((id) => /^.*node_modules[/\\](@[^/\\]+[/\\])?[^/\\]+/.exec(id)?.[0] ?? []))
const notice = `The files in this folder include code of these packages, which are other people's work.
One that is published without its licence's text is used under the Apache License 2.0, whose text is below.`
writeFileSync(`dist/${PARTS}/THIRD-PARTY.txt`, [notice, ...[...packages].sort().map(licenceOf)].join('\n\n'))
