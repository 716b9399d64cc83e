// Tells a secret from what a model's files say of tokens, keys and passwords in the ordinary way. Every repeat is
// bounded, so that the time is in proportion to the size.
import { decodeText } from './json-text.js'

/** Not inside a longer word, such as a run of base64. JSON writes the end of a line as `\n`. */
const word = (...forms: RegExp[]): RegExp =>
  new RegExp(`(?<![A-Za-z0-9](?<!\\\\[nrt]))(?:${forms.map(({ source }) => source).join('|')})`, 'g')

/** Secrets that their own form gives away. */
const FORMS: [kind: string, form: RegExp][] = [
  // Mail may have wrapped and quoted it.
  ['a ticket', word(/wst\d(?:[\w-](?:[ \\]?[\r\n][\s>]{0,16})?){100}/)],
  [
    'a private key',
    word(
      /BEGIN [A-Z0-9 ]{0,24}PRIVATE KEY[\s\S]{0,200}?[A-Za-z0-9+/]{32}/,
      // The same in base64, as a kubeconfig has it.
      /LS0tLS1CRUdJTiB(?:SU0EgUFJJ|QUklWQVRF|FQyBQUklW|PUEVOU1NI)/,
      /PuTTY-User-Key-File-\d|AGE-SECRET-KEY-1\w{50}/,
      // An Ed25519 key as libp2p writes it, and so a node's own.
      /CAESQ[\w+/-]{86}(?![\w+/-])/,
    ),
  ],
  [
    'an access token',
    word(
      /(?:hf|api_org)_[A-Za-z0-9]{30}/,
      /(?:AKIA|ASIA)[A-Z0-9]{16}(?![\w+/=])/,
      /gh[pousr]_[A-Za-z0-9]{30}|github_pat_\w{30}|glpat-[\w-]{20}/,
      /sk-(?:(?:proj|ant|svcacct|admin|or)-[\w-]{20}|[A-Za-z0-9]{20})/,
      /AIza[\w-]{35}(?![\w+/=-])|ya29\.[\w-]{30}/,
      /xox[abeprs]-\d[\w-]{16}|hooks\.slack\.com\/services\/[\w/]{30}/,
      /(?:wandb_v1|gsk|r8|npm|[rs]k_live|dckr_pat|lsv2_[a-z]{2})_[A-Za-z0-9][\w-]{3}[A-Za-z0-9]{16}/,
      /(?:nvapi|xai|pplx|pypi)-[A-Za-z0-9]{8}[\w-]{40}/,
      /eyJ[\w-]{10,999}\.eyJ[\w-]{10,9999}\.[\w-]{16}/,
    ),
  ],
]
const FORM_PLACEHOLDER = /x{8}|X{8}|0{16}|your|YOUR/

/** The password in a URL, a .netrc file or a call of curl. */
const LOGINS = [
  /:\/\/[^\s/:@"']{0,64}:([^\s/@"']{1,256})@[\w[]/g,
  /\b(?:machine\s{1,16}\S{1,256}(?<=\.\w+|localhost)|login\s{1,16}\S{1,256})\s{1,16}password\s{1,16}(\S{1,256})/g,
  /\bcurl [^\n]{0,200}?(?:-u|--user) ["']?[^\s:]{1,64}:([^\s"']{1,256})/g,
]
/** What follows these is a token if it looks random. */
const GIVEN =
  /(?:[?&](?:sig|X-\w+-Signature)=|\bBearer|\bBasic|\blogin(?: --\w+)?|:\/\/(?=[\w-]{1,256}@)) ?([\w+/=.%-]{16,256})/g

/** NAME=VALUE, `name: value`, `"name": "value"`, `env["NAME"] = "value"`, `<name>value` or `--name value`. */
const ASSIGNMENT =
  /(?:token|key|secret|pass(?:word|wd|phrase)?|pwd|auth|credentials?)(?<=([\w.-]{1,64}))(?:\\?["'”]?\]?(?:: ?str)?[ \t]{0,32}(:=|[:=>])|(?<=--[\w-]{1,64}) )(?=\s{0,64}\\?["'“]([^"'”\\\r\n]{1,256})|[ \t]{0,32}([^\s"'`]{1,256}))/gi
/** People choose these, so any value may be one. */
const PASSWORD_NAME = /(password|passwd|passphrase|_pwd|(db|smtp|ftp|admin|user)_pass|secret(_key)?)$/
/** Services hand these out. */
const TOKEN_NAME =
  /(^|_)((api|access|private|account|wandb|openai)_?key|(api|access|auth|bearer|refresh|hf|hub|github|gh|gitlab|slack)_?token)$/
const HARMLESS_NAME = /(public|pub|cache|hash|primary|sort|idempotency|page)_?(key|token)$|(mon|hot|tur)key$/
const PLACEHOLDER =
  /^[^A-Za-z0-9!@#]|^[A-Z]+(_[A-Z]+)*$|<.*>|\{.*\}|\(.*\)|\[.*\]|[([{}\],]$|\.\.\.|…|\*\*\*|xxx|XXX|^(pass(word)?|secret|token|string|changeme)$/
const FILLER =
  /your|[-_ ]here$|placeholder|redacted|dummy|required|optional|needed|^(none|null|true|false|default|[a-z]+:\/\/.*)$/i
/** Code and prose have names, types and examples where a file of settings has values. */
const CODE = /\.(py|md|jinja|rst|[cm]?js|ts|c|cc|cpp|cu|h)$/i
const NAMES_A_DIGEST = /hash|sha|md5|sum|digest|commit|rev|version|(^|[^a-z])(uu)?id([^a-z]|$)/i

/** Unlike words, names, numbers, paths and peer ids. */
function looksRandom(value: string): boolean {
  if (/[\s({[]|^[.~$]|^\/[a-z]+\/|^12D3KooW/.test(value) || FORM_PLACEHOLDER.test(value)) return false
  const isMixed = (run: string): boolean => (run.match(/\d\D|\D\d|[a-z][A-Z](?![a-z]{2})/g)?.length ?? 0) >= 3
  return /^[\da-f]{8}(-[\da-f]{4}){3}-/i.test(value) || (value.match(/[A-Za-z0-9+/]{16,}/g) ?? []).some(isMixed)
}

const isLiteral = (value: string): boolean => !PLACEHOLDER.test(value) && !FILLER.test(value)

function assignsSecret([, written, sign, quoted, bare]: RegExpMatchArray, isCode: boolean): boolean {
  const name = written.replace(/(?<=[a-z])(?=[A-Z])|[.-]/g, '_').toLowerCase()
  const value = quoted ?? bare
  if (HARMLESS_NAME.test(name)) return false
  if (looksRandom(value.split(/[,;&<]/)[0])) return true
  if (value.length < 5 || sign === '>' || !isLiteral(value) || name.endsWith(value.toLowerCase())) return false
  // A vocabulary gives the word "password" a number.
  if (bare !== undefined && (isCode || !sign || (sign === ':' && /^\d{1,7}$/.test(bare)))) return false
  const isVariable = /^(token|[A-Z_]*(TOKEN|KEY))$/.test(written) && /^(?=.*\d)(?=.*[a-z])[a-z\d-]{10,}$/i.test(value)
  return PASSWORD_NAME.test(name) || (!isCode && (isVariable || TOKEN_NAME.test(name)))
}

function secretInText(text: string, name: string): string | undefined {
  const has = (pattern: RegExp, counts: (match: RegExpMatchArray) => boolean): boolean => {
    for (const match of text.matchAll(pattern)) if (counts(match)) return true
    return false
  }
  for (const [kind, form] of FORMS) if (has(form, ([found]) => !FORM_PLACEHOLDER.test(found))) return kind
  if (LOGINS.some((login) => has(login, ([, password]) => isLiteral(password)))) return 'a password'
  const isCode = CODE.test(name)
  if (has(ASSIGNMENT, (match) => assignsSecret(match, isCode))) return 'a password, key or token'
  const alone = /^\s*["']?([\w+/=-]{32,128})["']?\s*$/.exec(text)?.[1]
  const isAlone = alone !== undefined && looksRandom(alone) && !NAMES_A_DIGEST.test(name)
  return isAlone || has(GIVEN, ([, value]) => looksRandom(value)) ? 'an access token' : undefined
}

/** The opcodes between two strings of a pickle, in protocols 2 to 5. */
const BETWEEN_STRINGS = /(?:q.|r.{4}|\x94)?(?:X.\0\0\0|\x8c.)|(?:q.|r.{4}|\x94)(?=[su][qrb.\x94])/gs

/** Says what kind of secret these bytes of the file `name` hold, if any, and never what it is. */
export function secretIn(bytes: Uint8Array, name: string): string | undefined {
  const found = secretInText(decodeText(bytes), name)
  if (found || !(bytes.includes(0) || bytes[0] === 0x80)) return found
  // Also UTF-32, a line of UTF-16 that a shell has added to UTF-8, and a pickle, which torch.save does not compress.
  const raw = Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length).toString('latin1')
  const isPickle = /^(\x80|PK)/.test(raw)
  return secretInText(isPickle ? raw.replace(BETWEEN_STRINGS, '":"') : raw.replace(/(?<!\0)\0{1,3}(?!\0)/g, ''), name)
}
