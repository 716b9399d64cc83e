import { cpSync, readFileSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import fc from 'fast-check'
import { expect, test } from 'vitest'
import { openCheckpoint } from '../../src/checkpoints/open.js'
import { secretIn } from '../../src/checkpoints/secrets.js'
import { loadWeights, saveWeights } from '../../src/checkpoints/weights-file.js'
import { f32, fixture, put, py, refusalOf, scratch, sha256, torchZip } from './samples.js'

// Made up here, so that no scanner takes this file for a leak.
const hex = sha256(Buffer.from('made up')).slice(0, 40)
const random = Buffer.from(hex.repeat(4), 'hex').toString('base64').replace(/\W/g, 'k')
const hub = `hf_${random.slice(0, 34)}`
const ticket = `wst1${random.repeat(3)}`

const utf16 = (text) => Buffer.from(text, 'utf16le')
const ENCODINGS = [
  (text) => Buffer.from(text),
  (text) => Buffer.from(`\ufeff${text.replaceAll('\n', '\r\n')}\r\n`),
  (text) => utf16(`\ufeff${text}`),
  (text) => utf16(text).swap16(),
  (text) => Buffer.from(Uint32Array.from(text, (each: string) => each.charCodeAt(0)).buffer),
]

test.each([
  ticket,
  `Join with this:\n> ${ticket.replace(/.{60}/g, '$&\n> ')}`,
  `-----BEGIN OPENSSH ${'PRIVATE'} KEY-----\n${random}\n`,
  JSON.stringify({ pem: `-----BEGIN ${'PRIVATE'} KEY-----\n${random}\n` }),
  readFileSync(fixture('data-folder-1/folder/key'), 'utf8'),
  hub,
  JSON.stringify({ output: `done\n${hub}` }),
  `[default]\nid = AKIA${hex.slice(0, 16).toUpperCase()}\n`,
  `ghp_${random.slice(0, 36)}`,
  `sk-proj-${random}`,
  `${hex}\n`,
  `export WANDB_API_KEY=${hex}\n`,
  `wandb login ${hex}`,
  `python train.py --hub_token ${hex} --lr 1`,
  `os.environ["COMET_KEY"] = "${hex}"`,
  `curl -H "Authorization: Bearer ${hex}"`,
  `git clone https://${hex}@example.com/a.git`,
  'url: postgres://ann:hunter2@db.example.com/runs',
  'machine example.com\n  login ann\n  password hunter2\n',
  'db:\n  password: hunter2  # rotate\n',
  'DB_PASSWORD=123456\n',
  'PGPASSWORD=hunter2 psql runs',
  'export SERVICE_TOKEN=abc123def456',
  `client-key-data: ${btoa(`-----BEGIN RSA ${'PRIVATE'} KEY-----`)}`,
  'password: p&ss(w0rd\n',
  '{"clientSecret":\n  "correct horse"}',
  "[service]\napi_key = 'abc-123-def'\n",
  `<token>${hex}</token>`,
])('secret %# is found in any encoding', (text) => {
  for (const encode of ENCODINGS) expect(secretIn(encode(text), 'notes.txt')).toBeDefined()
  expect(secretIn(Buffer.concat([Buffer.from('set -e\n'), utf16(`${text} ${hub}`)]), 'a')).toBeDefined()
})

test.each([
  ['config.json', '{"bos_token": "<s>", "pad_token": "PAD", "hub_token": "<HUB_TOKEN>", "use_auth_token": true}'],
  ['config.json', `{"eos_token": "reserved_special_token_0", "key": "model.layers.0", "_commit_hash": "${hex}"}`],
  ['config.json', '{"id2label": {"0": "B-PASSWORD"}, "label2id": {"password": 0}, "api_key": null, "secret": ""}'],
  ['vocab.json', '{\n"password": 28712,\n"hf_token": 3,\n"secret": 21078\n}'],
  ['vocab.txt', 'machine\nlearning\npassword\nsecret\n'],
  ['README.md', `HF_TOKEN=hf_${'x'.repeat(34)}\nOpenAI(api_key="token-abc123")\nlogin(token="YOUR_TOKEN")`],
  ['README.md', 'https://user:password@example.com and https://USER:$TOKEN@example.com:8000/a@b'],
  ['modeling_a.py', 'def f(password: str = None):\n  secret = self.fc1\n  key = self.k_proj(x)\n  g(token=hf_token)'],
  ['chat_template.jinja', "{% set bos_token = '<|begin|>' %}{{ eos_token }}"],
  [
    'run.sh',
    'export HF_TOKEN=$HF_TOKEN\nAPI_KEY="$(cat key)"\nPWD=/home/ann\nPASSWORD=\nINPUT_KEY=prompt\nlr=0.00001\n',
  ],
  ['train.yaml', 'hub_token: your_token_here\nforward_pass: single\nprivate_key: /etc/ssl/a.key\napi_key: EMPTY\n'],
  ['commit.txt', hex],
  ['attestation.json', readFileSync(fixture('data-folder-1/attestation.json'), 'utf8')],
])('%s has none: %#', (name, text) => {
  for (const encode of ENCODINGS) expect(secretIn(encode(text), name)).toBeUndefined()
})

test('weights and base64 are no secret', () => {
  const property = fc.property(fc.uint8Array({ minLength: 2000, maxLength: 9000 }), (bytes) => {
    expect(secretIn(bytes, 'a.bin')).toBeUndefined()
    expect(secretIn(Buffer.from(Buffer.from(bytes).toString('base64')), 'a.json')).toBeUndefined()
  })
  fc.assert(property, { seed: 1, numRuns: 50 })
})

async function travelling(folder, include?) {
  const { files, tensors, notes } = await loadWeights(folder, { include })
  const bytes = [...tensors.keys()].filter((name) => name.endsWith('::')).map((name) => name.slice(0, -2))
  return { paths: [...files.keys(), ...bytes].filter((name) => !name.endsWith('config.json')), notes: notes.join() }
}

test('secrets stay behind and are named, and only their own paths send them', async () => {
  const folder = scratch('folders/tied')
  const secrets = {
    'a.txt': ticket,
    'deploy/a.txt': hub,
    'a.pem': 'anything',
    'args.pkl': Buffer.from(`\x80\x04${py.dict({ wandb_key: py.text(hex) })}.`, 'latin1'),
    'head.gguf': `GGUF\0 ${hub}`,
    history: `${'ls -l\n'.repeat(400_000)}export T=${hub}\n${'ls -l\n'.repeat(400_000)}`,
    'training_args.bin': Buffer.from(`\x80\x02X\x09\0\0\0hub_tokenq\x05X\x25\0\0\0${hub}q\x06.`, 'latin1'),
  }
  for (const [name, content] of Object.entries(secrets)) put(folder, name, content)
  cpSync(fixture('data-folder-1/folder'), join(folder, 'state'), { recursive: true })
  symlinkSync(join(folder, 'state/key'), join(folder, 'inside'))
  symlinkSync(put(scratch(), 'private', hub), join(folder, 'outside'))

  for (const include of [undefined, ['*'], ['deploy/', 'state/', 'state', '*.txt', '*.pem', 'key']]) {
    const { paths, notes } = await travelling(folder, include)
    expect(paths).toEqual([])
    for (const name of [...Object.keys(secrets), 'state/', 'inside', 'outside']) expect(notes).toContain(`"${name}"`)
    expect(notes).not.toContain(hub)
  }
  for (const name of [...Object.keys(secrets), 'state/key'])
    expect((await travelling(folder, [name])).paths.filter((path) => path !== 'weightsync-tree.json')).toEqual([name])
  expect((await refusalOf(join(folder, 'state'))).message).toMatch(/data folder/)
})

test.each([
  ['config.json', `{"token": "${hub}"}`],
  ['head.pt', torchZip(py.dict({ w: py.tensor([4], [1]), token: py.text(hub) }))],
])('a model whose %s holds a secret is refused', async (name, content) => {
  const folder = scratch('folders/tied')
  put(folder, name, content)
  expect((await refusalOf(folder, { include: ['*'] })).message).toContain(`"${name}" seems to hold an access token`)
  expect((await travelling(folder, [`./${name}`])).notes).toContain(`warning: "${name}"`)
})

test('a lone file is judged too, and so is the metadata of a header', async () => {
  const lone = put(scratch(), 'a.pkl', hub)
  await expect(openCheckpoint(lone, { bytes: true, include: ['*'] })).rejects.toThrow(/seems to hold/)
  const path = join(scratch(), 'a.safetensors')
  await saveWeights(path, { w: f32(1) }, { metadata: { rank: '4', args: JSON.stringify({ wandb_api_key: hex }) } })
  expect(await loadWeights(path)).toMatchObject({ notes: [expect.stringContaining('metadata "args"')] })
  expect((await loadWeights(path)).metadata).toEqual({ rank: '4' })
})
