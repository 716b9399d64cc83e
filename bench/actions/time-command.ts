import { execFile } from 'node:child_process'
import { promisify } from 'node:util'

/** A shell takes the time, since this process holds a model, and needs 40 ms a GiB just to fork. */
export async function timeCommand(...words: string[]): Promise<{ ms: number; stdout: string }> {
  const { stdout, stderr } = await promisify(execFile)('bash', ['-c', 'TIMEFORMAT=%3R; time "$@"', 'bash', ...words])
  return { ms: 1000 * Number(stderr.trim().split('\n').at(-1)?.replace(',', '.')), stdout }
}
