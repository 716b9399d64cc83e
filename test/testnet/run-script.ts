import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { createInterface } from 'node:readline'
import { fileURLToPath } from 'node:url'
import { onTestFinished } from 'vitest'
import { scratch } from '../support/daemon.js'

/** Runs a built script with a temporary folder of its own, in which whatever it leaves behind shows. */
export function runScript(script: string, args: string[], env = {}) {
  const tmp = scratch()
  const path = fileURLToPath(new URL(`../../dist/scripts/testnet/${script}`, import.meta.url))
  const child = spawn(process.execPath, [path, ...args], { env: { ...process.env, TMPDIR: tmp, ...env } })
  const lines = createInterface({ input: child.stdout })
  const output = { stdout: '', stderr: '', events: [] }
  lines.on('line', (line) => {
    output.stdout += `${line}\n`
    if (line.startsWith('{')) output.events.push(JSON.parse(line))
  })
  child.stderr.on('data', (text) => (output.stderr += text))
  const all = (name: string) => output.events.filter(({ event }) => event === name)
  const ended = once(child, 'close').then(([code]) => ({ ...output, code, all }))
  onTestFinished(async () => {
    child.kill()
    await ended
  })
  async function event(name: string) {
    const gone = ended.then(({ stderr }) => Promise.reject(new Error(`It ended before "${name}": ${stderr}`)))
    gone.catch(() => {})
    while (all(name).length === 0) await Promise.race([once(lines, 'line'), gone])
    return all(name)[0]
  }
  return { tmp, child, ended, event }
}
