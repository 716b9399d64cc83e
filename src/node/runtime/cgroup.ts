import { readFileSync } from 'node:fs'
import { posix } from 'node:path'

function readText(path: string): string {
  try {
    return readFileSync(path, 'utf8')
  } catch {
    return ''
  }
}

/**
 * The least memory limit on this process's cgroup or any above it. libuv reads only the process's own, and Slurm,
 * systemd slices and Kubernetes pods set theirs higher up.
 */
export function cgroupMemoryLimit(root = '/'): number {
  const limits = readText(posix.join(root, 'proc/self/cgroup'))
    .split('\n')
    .flatMap((line) => {
      const [, controllers, path] = /^\d+:([^:]*):(\/.*)$/.exec(line) ?? []
      if (path === undefined || (controllers !== '' && !controllers.split(',').includes('memory'))) return []
      const [mount, files] =
        controllers === '' ? ['', ['memory.max', 'memory.high']] : ['memory', ['memory.limit_in_bytes']]
      const parts = path.split('/')
      return parts.flatMap((_, depth) =>
        files.map((file) => readText(posix.join(root, 'sys/fs/cgroup', mount, ...parts.slice(0, depth + 1), file))),
      )
    })
  return Math.min(...limits.map(Number).filter((limit) => limit > 0))
}
