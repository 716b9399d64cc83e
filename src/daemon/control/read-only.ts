// A second socket, for clients under other users. Whoever can enter its folder can read, and change nothing.
import { lstat, mkdir, readdir } from 'node:fs/promises'
import { quote, WeightSyncError } from '../../errors.js'
import { toJson } from '../json.js'
import { redact } from '../log/redact.js'
import type { Route } from './call.js'

const OF_A_MODEL = [
  '',
  '/wait',
  '/log',
  '/lag',
  '/staleness',
  '/layout',
  '/weights',
  '/file',
  '/changes',
  '/patches',
  '/events',
  '/channels',
  '/round',
]
/** A route that is added later is refused until it is listed. A client's id is known only to its own stream. */
const ALLOWED = [
  ...OF_A_MODEL.map((route) => `GET /v1/models/*${route}`),
  'PUT /v1/clients/*',
  'PUT /v1/clients/*/failure',
]

export function readOnly(routes: Record<string, Route>): Record<string, Route> {
  const refuse: Route = () => {
    throw new WeightSyncError('forbidden', "This socket is read-only. Use the data folder, as the daemon's user.")
  }
  const withoutTickets = (seen: unknown): unknown =>
    JSON.parse(redact(toJson(seen)), (key, value) => (key === 'ticket' && typeof value === 'string' ? null : value))
  const telling = ['GET /v1/status', 'GET /v1/overview'].map((pattern): [string, Route] => [
    pattern,
    async (call) => withoutTickets(await routes[pattern](call)),
  ])
  const entries = Object.entries(routes).map(([pattern, route]) => [
    pattern,
    ALLOWED.includes(pattern) ? route : refuse,
  ])
  return Object.fromEntries([...entries, ...telling])
}

/** Makes it if it is missing, for the daemon's user and group. */
export async function prepareReadersFolder(dir: string): Promise<void> {
  const refuse = (cause: string): never => {
    throw new WeightSyncError('bad_folder', `--readers: ${quote(dir)} ${cause}`)
  }
  if (process.platform === 'win32') refuse('cannot be used, since Windows has no sockets in folders.')
  await mkdir(dir, { recursive: true, mode: 0o750 })
  const { mode, uid } = await lstat(`${dir}/.`)
  const remedy = 'Name a new folder inside it, which the daemon then makes.'
  if (mode & 0o022 || (uid !== 0 && uid !== process.geteuid?.())) refuse(`can be written by other users. ${remedy}`)
  if ((await readdir(dir)).some((name) => !/^(tmp-)?control\.\w+$/.test(name))) refuse(`has other files. ${remedy}`)
}
