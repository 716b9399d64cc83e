// An input is a frame. The top bit of its type says that it is a reply, and type 0 stands for the entries of a piece.
import assert from 'node:assert/strict'
import { printable } from '../../../src/errors.js'
import { decodeAck, encodeAck, makeAck } from '../../../src/framing/ack.js'
import { decodeEntries, PiecePacker } from '../../../src/framing/entries.js'
import {
  decodeFrameHeader,
  decodeMessage,
  encodeFrameHeader,
  encodeMessage,
  FRAME_HEADER_BYTES,
  MESSAGE_TYPES,
  messageName,
  WEIGHT_SYNC,
} from '../../../src/framing/frames.js'
import { assertSameBytes } from '../agree.js'
import { fixtures } from '../fixtures.js'
import { MESSAGES, readForm } from '../mesh-parsers.js'
import { JSON_WORDS, mutateJson } from '../mutate-json.js'
import { MESH, sampleRecords } from '../sample-records.js'
import type { Target } from '../target.js'

const ENTRIES = 0
const REPLY = 0x80

function frame(type: number, parts: Uint8Array[]): Buffer {
  const payload = Buffer.concat(parts)
  return Buffer.concat([encodeFrameHeader({ type, length: payload.length }), payload])
}

/** A request and a reply of each type. */
async function sampleMessages() {
  const byType = Object.fromEntries((await sampleRecords()).map((record) => [record.type, record]))
  const { card, roster, report, version, snapshot, contribution, receipt } = byType
  const [position] = report.positions
  const { model, head } = position
  const greeting = { card, roster, degree: 3, format: 2 }
  const contributions = [{ id: head.id, learner: MESH, samples: 1 }]
  return {
    hello: [greeting, greeting],
    bye: [{ stopping: true, report }, {}],
    sync: [{ since: 1 }, { cursor: 2, degree: 3, changed: [['roster', 4]] }],
    notices: [{ keys: ['roster'] }, { notices: [{ record: roster, age: 0.5 }] }],
    head: [{ counter: 1, position, version, pieces: version.pieces }, {}],
    versions: [{ model, from: head, count: 2 }, { versions: [version] }],
    snapshots: [{ model }, { snapshots: [snapshot] }],
    holds: [
      { model, hashes: [head.id] },
      { held: '1', fetching: false },
    ],
    piece: [{ hash: head.id, patient: true, compress: false }, { answer: 'raw' }],
    offer: [{ contribution, attempt: 1 }, { receipt }],
    receipt: [{ receipt }, {}],
    round: [{ model }, { base: head, quorum: 2, contributions, missing: [MESH], closesAt: 1 }],
    preview: [
      { model, parent: head.id, whole: null, preview: 1, from: 0, pieces: version.pieces, abandoned: false },
      { wanted: true },
    ],
    forward: [{ to: MESH, hops: 2, type: MESSAGE_TYPES.round }, {}],
  } satisfies Record<keyof typeof MESSAGE_TYPES, unknown>
}

function readEntries(piece: Buffer): string {
  const packer = new PiecePacker(piece.length + 1)
  const pieces = [...[...decodeEntries(piece)].map((entry) => packer.add(entry)), packer.finish()]
  assertSameBytes(Buffer.concat(pieces.filter(Boolean)), piece, 'Entries do not pack into their piece')
  return 'entries'
}

function readAck(payload: Buffer): string {
  const ack = decodeAck(payload)
  assert(ack.applied || (ack.error && ack.error === printable(ack.error)), 'A failure has no printable cause')
  assert.equal(decodeAck(encodeAck(ack)).code, ack.code)
  return `ack ${ack.code}`
}

function readMessage(type: number, side: 'request' | 'reply', payload: Uint8Array): string {
  const { body, tail } = decodeMessage(payload)
  const name = messageName(type)
  if (!name) return 'unknown'
  const message = readForm(MESSAGES[name][side], body, 'A message')
  assert(MESSAGES[name][side].safeParse(message).success, 'The compiled schema takes what the plain one refuses')
  return name === 'forward' && side === 'request' ? readMessage(message.type, side, tail) : `${name} ${side}`
}

export const target: Target = {
  covers: /src\/.*\/(frames|ack|entries|strict-json|messages|(model|member)-records)\.js/,
  words: [...JSON_WORDS, '['.repeat(33)],
  async seeds() {
    const facts = { from: MESH, bytesReceived: 9, validFormat: true }
    const version = { model: 'policy', seq: 1, id: '0'.repeat(64) }
    const acks = [makeAck({ ...facts, version }), makeAck({ ...facts, error: { code: 'busy', message: 'Later.' } })]
    const messages = Object.entries(await sampleMessages()).flatMap(([name, [request, reply]]) => [
      frame(MESSAGE_TYPES[name], encodeMessage(request, encodeMessage({ model: 'policy' }))),
      frame(MESSAGE_TYPES[name] | REPLY, encodeMessage(reply)),
    ])
    const pieces = fixtures(/folder\/pieces\//).map((piece) => frame(ENTRIES, [piece]))
    return [...messages, ...acks.map((ack) => frame(WEIGHT_SYNC, [encodeAck(ack)])), ...pieces]
  },
  mutate(input, random, other) {
    const split = (bytes: Buffer): Buffer[] => {
      const payload = bytes.subarray(FRAME_HEADER_BYTES)
      if (bytes[0] === WEIGHT_SYNC) return [payload]
      return [payload.subarray(4, 4 + payload.readUInt32BE()), payload.subarray(4 + payload.readUInt32BE())]
    }
    const [old, tail] = split(input)
    const json = mutateJson(old, random, other[0] === ENTRIES ? old : split(other)[0])
    return frame(
      input[0],
      tail ? [encodeFrameHeader({ type: 0, length: json.length }).subarray(1), json, tail] : [json],
    )
  },
  repair(input) {
    const growth = input.length - FRAME_HEADER_BYTES - input.readUInt32BE(1)
    input.writeUInt32BE(input.length - FRAME_HEADER_BYTES, 1)
    if (messageName(input[0] & ~REPLY)) input.writeUInt32BE(input.readUInt32BE(5) + growth, 5)
  },
  run(input) {
    // The stream's reader waits for a whole header, and then for the payload.
    if (input.length < FRAME_HEADER_BYTES) return 'no header'
    const header = decodeFrameHeader(input)
    assertSameBytes(encodeFrameHeader(header), input.subarray(0, FRAME_HEADER_BYTES), 'A header changes on its way')
    const payload = input.subarray(FRAME_HEADER_BYTES, FRAME_HEADER_BYTES + header.length)
    if (header.type === ENTRIES) return readEntries(payload)
    if (header.type === WEIGHT_SYNC) return readAck(payload)
    return readMessage(header.type & ~REPLY, header.type & REPLY ? 'reply' : 'request', payload)
  },
}
