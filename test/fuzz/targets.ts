import type { Target } from './target.js'

/** Each is a file of targets/. */
export const TARGET_NAMES = [
  'frames',
  'spfc',
  'blocks',
  'pieces',
  'records',
  'tickets',
  'safetensors',
  'patch-stream',
  'zip',
  'pickle',
  'distributed',
]

export async function loadTarget(name: string): Promise<Target> {
  return (await import(new URL(`./targets/${name}.js`, import.meta.url).href)).target
}
