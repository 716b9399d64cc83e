import { createHash } from 'node:crypto'
import { cpSync, readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { expect } from 'vitest'
import { readDataFolder } from '../../src/history/folder/data-folder.js'
import { Files } from '../../src/history/folder/files.js'
import { modelFolder } from '../../src/history/folder/paths.js'
import { diskVolume } from '../../src/history/folder/volume.js'
import { Store } from '../../src/history/store/store.js'
import { nudge, randomModel, scratchDir } from '../support/nodes.js'

export const ELEMENTS = 48_000
export const MODEL_BYTES = 4 * ELEMENTS

/** Unrelated from one `seq` to the next, so that a snapshot is due at every odd one from 3. */
export function dense(seq) {
  const bytes = createHash('shake128', { outputLength: MODEL_BYTES }).update(`${seq}`).digest()
  const data = Float32Array.from(new Int32Array(bytes.buffer, bytes.byteOffset, ELEMENTS), (value) => value / 2 ** 31)
  return new Map([['weight', { dtype: 'F32', shape: [ELEMENTS], data }]])
}

export const sparse = (seq) => nudge(randomModel(), seq)

export function digest(tensors) {
  const hash = createHash('sha256')
  for (const [name, { data }] of tensors) hash.update(name).update(data)
  return hash.digest('hex')
}

export const liveDigest = (model) => model.read(({ tensors }) => digest(tensors))

export async function digestAt(model, version) {
  const lease = await model.checkout(version)
  const result = digest(lease.tensors)
  lease.release()
  return result
}

export async function publishAll(model, count, make = sparse) {
  const versions = []
  for (let left = count; left > 0; left--) versions.push(await model.publish(make((model.version?.seq ?? 0) + 1)))
  return versions
}

export function filesIn(dir) {
  const paths = readdirSync(dir, { recursive: true }).filter((path) => statSync(join(dir, path)).isFile())
  return new Map(paths.sort().map((path) => [path, readFileSync(join(dir, path))]))
}

export function flipped(bytes, at = bytes.length >> 1, bit = 0) {
  const copy = Buffer.from(bytes)
  copy[at] ^= 1 << bit
  return copy
}

export const flipBit = (path) => writeFileSync(path, flipped(readFileSync(path)))

/** For background work that ends with no event. */
export const eventually = (read) => expect.poll(read, { interval: 20, timeout: 30_000 })

export const FIXTURE = fileURLToPath(new URL('../fixtures/data-folder-1', import.meta.url))
export const fixture = JSON.parse(readFileSync(join(FIXTURE, 'expected.json'), 'utf8'))

export function copyOfFixture() {
  const dir = scratchDir()
  cpSync(join(FIXTURE, 'folder'), dir, { recursive: true })
  return dir
}

/** The file of the first piece of a version's own payload, or of its snapshot. */
export async function piecePath(dir, seq, what = 'payload') {
  const [history] = (await Store.open(await readDataFolder(dir))).histories.values()
  const { version, snapshot } = [...history.retained.values()].find((retained) => retained.version.seq === seq)
  const piece = { payload: version.pieces[0], layout: version.layout, snapshot: snapshot?.record.pieces[0] }[what]
  return join(dir, 'pieces', piece.hash)
}

/** Waits until a volume, or a folder, holds the snapshot of version `seq` of model "m". */
export function snapshotted(where, seq) {
  const files = new Files(typeof where === 'string' ? diskVolume(where) : where, true)
  const seqs = async () => {
    const paths = [...(await files.volume.list(`${modelFolder('m')}/snapshots`)).keys()].filter(
      (path) => !path.includes('.tmp'),
    )
    return Promise.all(paths.map(async (path) => (await files.readSealed(path))?.version.seq))
  }
  return eventually(seqs).toContain(seq)
}
