// An input that starts with a brace is a ticket's JSON, to be packed. Any other is the text of a ticket.
import assert from 'node:assert/strict'
import { deflateRawSync } from 'node:zlib'
import { describeTicket, parseTicket, peerOfAddress, redeem } from '../mesh-parsers.js'
import { mutateBytes } from '../mutate-bytes.js'
import { JSON_WORDS, jsonBytes, mutateJson } from '../mutate-json.js'
import { MESH, sampleRecords } from '../sample-records.js'
import type { Target } from '../target.js'

const SEED = Buffer.alloc(32, 7).toString('base64url')
const NOW = 2
/** Parsed, and never dialled. */
const ADDRESSES = ['/ip4/127.0.0.1/tcp/7447', '/ip6/::1/tcp/1', '/dns4/localhost/tcp/7447/ws']

const isJson = (input: Buffer): boolean => input[0] === '{'.charCodeAt(0)
const textOf = (packed: Buffer): string => `wst1${packed.toString('base64url')}`

export const target: Target = {
  covers: /src\/.*\/(tickets|strict-json|record)\.js/,
  words: [...JSON_WORDS, 'wst1', 'wst2', ' ', '\r\n', "'", '\xe2\x80\x8b', '=', '/p2p/', '/unix/', '/ip6zone/', '%'],
  async seeds() {
    const grant = (await sampleRecords()).find(({ type }) => type === 'grant')
    const addresses = ADDRESSES.map((address) => `${address}/p2p/${MESH}`)
    return [null, NOW - 1].flatMap((expires) => {
      const json = jsonBytes({ grant: { ...grant, expires }, seed: SEED, addresses })
      const text = textOf(deflateRawSync(json))
      return [json, Buffer.from(text), Buffer.from(`"${text.replace(/.{72}/g, '$&\n')}"`)]
    })
  },
  mutate(input, random, other) {
    if (isJson(input)) return mutateJson(input, random, isJson(other) ? other : input)
    return Buffer.from(textOf(mutateBytes(Buffer.from(String(input).slice(4), 'base64url'), random, other)))
  },
  async run(input) {
    const text = isJson(input) ? textOf(deflateRawSync(input)) : String(input)
    try {
      const ticket = parseTicket(text)
      const dialable = ticket.addresses.some(peerOfAddress)
      const { role } = describeTicket(text)
      await redeem(ticket, MESH, NOW)
      return `${role} ${dialable}`
    } catch (error) {
      assert(!error.message.includes(SEED.slice(0, 12)), "A message repeats the ticket's secret")
      throw error
    }
  },
}
