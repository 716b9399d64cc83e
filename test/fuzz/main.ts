// The long form:  npm run fuzz -- [TARGET...] [--seconds N] [--seed N] [--replay FILE]
import { hash, randomInt } from 'node:crypto'
import { cpSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { resolve } from 'node:path'
import { parseArgs } from 'node:util'
import { Worker } from 'node:worker_threads'
import type { Fault } from './fuzzer.js'
import { instrumentFolder } from './instrument.js'
import { loadTarget, TARGET_NAMES } from './targets.js'
import { measuredAttempt } from './trial.js'

const HOME = '.cache/fuzz'
const HANG_SECONDS = 60

function report(name: string, { input, description }: Fault): void {
  const path = `${HOME}/faults/${name}-${hash('sha256', input).slice(0, 12)}`
  mkdirSync(`${HOME}/faults`, { recursive: true })
  writeFileSync(path, input)
  console.log(`FAULT: npm run fuzz -- ${name} --replay ${path}\n${description.slice(0, 1000)}\n`)
  process.exitCode = 1
}

function summarise(name: string, branches: string[], { executions, results, corpus, seen }): void {
  const missed = branches.filter((_, branch) => seen[branch] === 0)
  writeFileSync(`${HOME}/${name}.missed`, missed.join('\n'))
  console.log(
    `${name}: ${executions} executions, ${results} with a result; ${corpus} inputs kept; ` +
      `${branches.length - missed.length} of ${branches.length} branches (the rest are in ${HOME}/${name}.missed)`,
  )
}

async function fuzz(name: string, seconds: number, seed: number): Promise<void> {
  const folder = `${HOME}/counted/${name}`
  rmSync(folder, { recursive: true, force: true })
  cpSync(`${HOME}/build`, folder, { recursive: true })
  const branches = instrumentFolder(folder, (await loadTarget(name)).covers)
  /** The count of inputs begun, and the length of the one in `current`. */
  const pulse = new Uint32Array(new SharedArrayBuffer(8))
  const current = new Uint8Array(new SharedArrayBuffer(2 ** 20))
  const worker = new Worker(resolve(folder, 'test/fuzz/worker.js'), {
    workerData: { name, seed, seconds, branches: branches.length, pulse, current },
    resourceLimits: { maxOldGenerationSizeMb: 2048, stackSizeMb: 1 },
  })
  const stop = (description: string): void => {
    report(name, { input: Buffer.from(current.subarray(0, pulse[1])), description })
    worker.terminate()
  }
  let last = -1
  const watchdog = setInterval(() => {
    if (pulse[0] === last) stop(`It ran for over ${HANG_SECONDS} s.`)
    last = pulse[0]
  }, HANG_SECONDS * 1000)
  worker.on('error', (error) => stop(String(error.stack)))
  worker.on('message', ({ fault, summary }) => (fault ? report(name, fault) : summarise(name, branches, summary)))
  await new Promise((done) => worker.on('exit', done))
  clearInterval(watchdog)
}

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { seconds: { type: 'string', default: '600' }, seed: { type: 'string' }, replay: { type: 'string' } },
})
const names = positionals.length > 0 ? positionals : TARGET_NAMES
const [seconds, seed] = [Number(values.seconds), Number(values.seed ?? randomInt(2 ** 31))]

if (!names.every((name) => TARGET_NAMES.includes(name)) || !(seconds >= 0) || !Number.isInteger(seed)) {
  console.error(`Usage: npm run fuzz -- [${TARGET_NAMES.join('|')}]... [--seconds N] [--seed N] [--replay FILE]`)
  process.exitCode = 2
} else if (values.replay) {
  const target = await loadTarget(names[0])
  const { outcome, fault, milliseconds } = await measuredAttempt(target, readFileSync(values.replay))
  target.close?.()
  console.log(fault ?? `${outcome}, in ${Math.round(milliseconds)} ms`)
  process.exitCode = fault ? 1 : 0
} else {
  console.log(`Fuzzing each target for ${seconds} s, with --seed ${seed}.`)
  for (const name of names) await fuzz(name, seconds, seed)
}
