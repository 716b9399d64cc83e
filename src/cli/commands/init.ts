import { mkdir, rm, writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { quote, WeightSyncError } from '../../errors.js'
import { ROLES } from '../../history/records/member-records.js'
import { describeTicket } from '../../node/members/tickets.js'
import { foundInFolder } from '../../node/without-daemon.js'
import { absolutePath, type Context } from '../context.js'
import { localTime, table } from '../format.js'

/** It replaces nothing, and after a failure it leaves none of its files. */
async function makeMesh(dir: string, expires: number | 'never'): ReturnType<typeof foundInFolder> {
  const owner = join(dir, 'owner')
  const made: string[] = []
  try {
    await mkdir(dir, { recursive: true, mode: 0o700 })
    await mkdir(owner, { mode: 0o700 })
    made.push(owner)
    const founded = await foundInFolder(owner, expires)
    for (const role of ROLES) {
      const path = join(dir, `${role}.ticket`)
      await writeFile(path, '', { flag: 'wx', mode: 0o600 })
      made.push(path)
      await writeFile(path, `${founded.tickets[role]}\n`, { flush: true })
    }
    return founded
  } catch (cause) {
    for (const path of made) await rm(path, { recursive: true })
    const { code, path = dir } = cause as NodeJS.ErrnoException
    if (code !== 'EEXIST') throw cause
    throw new WeightSyncError('bad_folder', `${quote(path)} exists already, and is left as it is. Name another folder.`)
  }
}

export async function init({ out }: Context, given: string, options: { expires?: number | 'never' }): Promise<void> {
  const dir = absolutePath(given)
  const { mesh, tickets: texts } = await makeMesh(dir, options.expires ?? 'never')
  const [owner, { expires }] = [join(dir, 'owner'), describeTicket(texts.reader)]
  const tickets = ROLES.map(
    (role) => [role, { path: join(dir, `${role}.ticket`), id: describeTicket(texts[role]).id }] as const,
  )
  out.result({ mesh, owner, expires, tickets: Object.fromEntries(tickets) }, [
    `Made the mesh ${mesh}.`,
    ...table([
      [owner, "the owner's data folder"],
      ...tickets.map(([role, { path, id }]) => [path, `admits ${role}s; its id is ${id}`]),
    ]),
  ])
  out.note(
    `The tickets are good ${expires ? `until ${localTime(expires)}` : 'until they are revoked'}. Keep all four secret.`,
    'Use one with: weightsync run --join-file FILE --via HOST:PORT',
  )
}
