import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { join } from 'node:path'
import { onTestFinished } from 'vitest'
import { createNode } from '../../src/index.js'

/** Removed when the test ends, after the nodes that were started later have stopped. */
export function scratchDir() {
  const dir = mkdtempSync(join(tmpdir(), 'weightsync-test-'))
  onTestFinished(() => rmSync(dir, { recursive: true, force: true, maxRetries: 5 }))
  return dir
}

/** A real node on loopback, stopped when the test ends. */
export async function startNode(options = {}) {
  const node = await createNode(options)
  onTestFinished(() => node.stop())
  return node
}

export async function joinNode(owner, role = 'reader', options = {}) {
  return startNode({ join: await owner.invite({ role }), ...options })
}

/** The detail of the next event that passes the filter. */
export function nextEvent(target, type, filter = (_detail) => true) {
  return new Promise((resolve) => {
    const listener = ({ detail }) => {
      if (!filter(detail)) return
      target.removeEventListener(type, listener)
      resolve(detail)
    }
    target.addEventListener(type, listener)
  })
}

export function seeded(seed) {
  let state = seed >>> 0
  return () => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0
    return state / 2 ** 32
  }
}

export const f32 = (values, shape = [values.length]) => ({ dtype: 'F32', shape, data: Float32Array.from(values) })

/** Two f32 tensors with `elements` random values between them. */
export function randomModel(elements = 1000, seed = 1) {
  const random = seeded(seed)
  const values = (length) => Float32Array.from({ length }, () => random() - 0.5)
  return new Map([
    ['weight', { dtype: 'F32', shape: [elements - 10], data: values(elements - 10) }],
    ['bias', { dtype: 'F32', shape: [10], data: values(10) }],
  ])
}

/** Changes about `share` of the elements, and at least one of each tensor, in place. */
export function nudge(tensors, seed, share = 0.01) {
  const random = seeded(seed)
  for (const { data } of tensors.values()) {
    for (let count = Math.ceil(data.length * share); count > 0; count--) {
      data[Math.floor(random() * data.length)] += random() / 100 + 0.001
    }
  }
  return tensors
}

/** Names and bytes, in a form that `toEqual` compares bit for bit, and quickly. */
export function bitsOf(tensors) {
  return [...tensors].map(([name, { data }]) => [
    name,
    Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString('base64'),
  ])
}

export const liveBits = (model) => model.read(({ tensors }) => bitsOf(tensors))

/** How many units an open version sends to a client that has another. Infinity if it sends all. */
export async function changedUnits(opened, since) {
  const changes = await opened.changesSince(since)
  let count = changes ? 0 : Infinity
  await changes?.((run, patch) => {
    count += patch?.indices?.length ?? run.length / 4
  })
  return count
}
