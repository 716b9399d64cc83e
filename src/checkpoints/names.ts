import { quote } from '../errors.js'
import { BLOCK_BYTES, sameShape, tensorBytes } from '../weights/tensors/layout.js'
import type { Contents, StoredTensor } from './checkpoint.js'
import { listNames } from './refusals.js'

/**
 * What DistributedDataParallel, torch.compile, activation checkpointing and FSDP put into names. Further in, `module`
 * is as likely to be a name that the model's author chose.
 */
const WRAPPERS = /(?<=^|\.)(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.(?=.)/g
const LEADING = /^(?:module\.)+(?=.)/

export const unwrapName = (name: string): string => name.replace(WRAPPERS, '').replace(LEADING, '')

export function stripPrefixes({ tensors, notes }: Contents): StoredTensor[] {
  const prefixes = new Set<string>()
  const originals = new Map<string, string>()
  for (const { name } of tensors) {
    const other = originals.get(unwrapName(name))
    if (other !== undefined) {
      notes.push(`Kept the names' prefixes, because ${quote(other)} and ${quote(name)} would collide without them.`)
      return tensors
    }
    originals.set(unwrapName(name), name)
    const start = /^(?:module\.|_orig_mod\.)+(?=.)/.exec(name)?.[0] ?? ''
    for (const prefix of [start, ...(name.slice(start.length).match(WRAPPERS) ?? [])]) if (prefix) prefixes.add(prefix)
  }
  if (prefixes.size === 0) return tensors
  notes.push(`Stripped ${listNames([...prefixes])} from names; --keep-prefixes keeps it.`)
  return tensors.map((tensor) => ({
    ...tensor,
    name: unwrapName(tensor.name),
    tiedTo: tensor.tiedTo && unwrapName(tensor.tiedTo),
  }))
}

async function sameValues(a: StoredTensor, b: StoredTensor): Promise<boolean> {
  if (a.dtype !== b.dtype || !sameShape(a.shape, b.shape)) return false
  const bytes = tensorBytes(a)
  const kept = Buffer.allocUnsafe(Math.min(bytes, 16 * BLOCK_BYTES))
  for (let offset = 0; offset < bytes; offset += kept.length) {
    const length = Math.min(kept.length, bytes - offset)
    kept.set(await a.read(offset, length))
    if (!kept.subarray(0, length).equals(await b.read(offset, length))) return false
  }
  return true
}

/** Ties each copy to its owner, if it still is one: a program may have changed it and kept the file's metadata. */
export async function tieCopies({ tensors, notes }: Contents): Promise<StoredTensor[]> {
  const byName = new Map(tensors.map((tensor) => [tensor.name, tensor]))
  const owners = new Set(tensors.map(({ tiedTo }) => tiedTo))
  const result: StoredTensor[] = []
  for (const tensor of tensors) {
    const owner = tensor.copyOf === undefined || owners.has(tensor.name) ? undefined : byName.get(tensor.copyOf)
    if (!owner || owner.copyOf !== undefined || owner.tiedTo !== undefined) result.push(tensor)
    else if (await sameValues(owner, tensor)) result.push({ ...tensor, tiedTo: owner.name })
    else {
      notes.push(`${quote(tensor.name)} was saved as tied to ${quote(owner.name)}, but now differs, so it is untied.`)
      result.push(tensor)
    }
  }
  return result
}
