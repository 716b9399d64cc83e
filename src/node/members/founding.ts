import type { PrivateKey } from '@libp2p/interface'
import { peerIdFromPrivateKey } from '@libp2p/peer-id'
import type { Membership } from '../../history/folder/data-folder.js'
import type { Files } from '../../history/folder/files.js'
import { ROLES, type Role } from '../../history/records/member-records.js'
import { Signer } from '../../history/records/record.js'
import type { Env } from '../runtime/env.js'
import { makeTicket } from './tickets.js'

/**
 * Makes a folder the owner's, and gives a ticket for each role. It gets no file `members`: others may form the mesh
 * before the owner first runs, so that must not take itself for the only one.
 */
export async function foundMesh(
  files: Files,
  key: PrivateKey,
  env: Env,
  expires: number | 'never',
): Promise<{ mesh: string; tickets: Record<Role, string> }> {
  const mesh = peerIdFromPrivateKey(key).toString()
  const tickets = {} as Record<Role, string>
  for (const role of ROLES)
    tickets[role] = await makeTicket(new Signer(key, mesh), env, { role, expires, addresses: [] })
  await files.writeSealed('membership', { peer: mesh, mesh, credential: null, contacts: [] } satisfies Membership)
  return { mesh, tickets }
}
