// Runs "On two machines" of docs/guides/trainer.md as it is written: packing and installing here, under a scratch
// prefix, and the rest on two hosts in namespaces. It needs root, git, curl, systemd-analyze and the npm registry.
// Usage: node dist/bench/mesh/guide.js [REPOSITORY]
import { type ChildProcess, spawn } from 'node:child_process'
import { once } from 'node:events'
import { chmodSync, cpSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs'
import { dirname, join, resolve } from 'node:path'
import { loadWeights, saveWeights } from '../../src/index.js'
import { check, digestOf, MIB, nudge, randomModel, scratchDir } from './common.js'
import { Lan, makeHost } from './namespaces.js'

const repository = resolve(process.argv[2] ?? '.')
const dir = scratchDir()
chmodSync(dir, 0o755)

/** There is no sshd or systemd in a namespace, and this script is root already. */
const STAND_INS = {
  sudo: 'exec "$@"',
  scp: `cp -p "$1" "${dir}/\${2%:}/"`,
  systemctl: `[ "$1 $2" = "enable --now" ]
    unit=/etc/systemd/system/$3.service
    systemd-analyze verify "$unit"
    value() { sed -n "s/^$1=-\\?//p" "$unit"; }
    user=$(value User)
    install -d -o "$user" -m "$(value StateDirectoryMode)" "/var/lib/$(value StateDirectory)"
    install -d -o "$user" "/var/cache/$(value CacheDirectory)"
    settings="$(value Environment) $(cat "$(value EnvironmentFile)")"
    cd /
    env -i PATH="/usr/local/bin:/usr/bin:${dirname(process.execPath)}" $settings \\
      setpriv --reuid "$user" --regid "$user" --clear-groups $(value ExecStart) &`,
}
for (const folder of ['bin', 'prefix', 'pack', 'A', 'B']) mkdirSync(join(dir, folder))
for (const [name, script] of Object.entries(STAND_INS)) {
  writeFileSync(join(dir, 'bin', name), `#!/bin/sh -e\n${script}\n`, { mode: 0o755 })
}

/** Each leads a process group, which holds whatever it leaves running. */
const started: ChildProcess[] = []
function signalGroup({ pid }: ChildProcess, signal: NodeJS.Signals): void {
  try {
    process.kill(-(pid as number), signal)
  } catch {
    // The group is empty.
  }
}
process.prependListener('exit', () => {
  for (const child of started) signalGroup(child, 'SIGKILL')
})

/** Resolves when the script has succeeded, or if it is to be left running, when its node is ready. */
async function run(
  script: string,
  { enter = [], folder, env }: { enter?: string[]; folder: string; env: NodeJS.ProcessEnv },
): Promise<ChildProcess> {
  console.log(`\n[${folder}]\n${script}`)
  const [command, ...args] = [...enter, 'bash', '-eo', 'pipefail', '-c', `cd ${join(dir, folder)}\n${script}`]
  const child = spawn(command, args, { env, detached: true, stdio: ['ignore', 'pipe', 'inherit'] })
  started.push(child)
  child.stdout.pipe(process.stdout, { end: false })
  const ended = once(child, 'exit').then(([code]) => code && Promise.reject(new Error(`That exited with ${code}.`)))
  await (script.includes('left running') ? Promise.race([once(child.stdout, 'data'), ended]) : ended)
  return child
}

const [, page] = readFileSync(join(repository, 'docs/guides/trainer.md'), 'utf8').split('\n## On two machines\n')
const [pack, install, ...steps] = [...page.matchAll(/^```sh\n(.*?)^```/gms)].map(([, script]) => script)

const PATH = `${dir}/bin:${dir}/prefix/bin:${process.env.PATH}`
const outside = { folder: 'pack', env: { ...process.env, PATH, REPOSITORY: repository } }
await run(pack, outside)
const packed = readdirSync(join(dir, 'pack/weightsync')).find((name) => name.endsWith('.tgz')) as string
cpSync(join(dir, 'pack/weightsync', packed), join(dir, 'pack', packed))
await run(install, { ...outside, env: { ...outside.env, npm_config_prefix: join(dir, 'prefix') } })

const tensors = randomModel(4 * MIB)
await saveWeights(join(dir, 'A/step-100.safetensors'), tensors)
const first = digestOf(tensors)
await saveWeights(join(dir, 'A/step-200.safetensors'), nudge(tensors))

const lan = await Lan.make()
const hosts = { A: await makeHost(), B: await makeHost() }
for (const [index, host] of Object.values(hosts).entries()) {
  await lan.plug(host, `10.7.0.${index + 1}/24`)
  await host.sh(`mkdir /run/etc /run/work
    mount -t overlay overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work /etc
    for folder in /var/lib /var/cache /var/log; do mount -t tmpfs -o mode=755 tmpfs $folder; done
    mount --bind ${dir}/prefix /usr/local`)
}

const running: ChildProcess[] = []
for (const script of steps) {
  const [where] = script.split('\n')
  if (where.includes('both stopped')) {
    const ended = running.map((child) => once(child, 'close'))
    for (const child of running) signalGroup(child, 'SIGINT')
    await Promise.all(ended)
  }
  for (const name of where.match(/\b[AB]\b/g) as ('A' | 'B')[]) {
    const PATH = `${dir}/bin:/usr/local/bin:/usr/sbin:/usr/bin:${dirname(process.execPath)}`
    const env = { PATH, HOME: join(dir, name), npm_config_prefix: '/usr/local' }
    const child = await run(script, { enter: hosts[name].enter, folder: name, env })
    if (where.includes('left running')) running.push(child)
  }
}

await hosts.B.sh(`cp -rL /var/cache/weightsync/models/policy ${dir}/B/served`)
const digestAt = async (path: string): Promise<string> => digestOf((await loadWeights(join(dir, path))).tensors)
check("B's first mirror holds step 100 bit for bit", (await digestAt('B/models/policy')) === first)
check("the service's mirror holds step 200 bit for bit", (await digestAt('B/served')) === digestOf(tensors))
process.exit()
