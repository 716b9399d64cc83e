import crypto from 'node:crypto'
import { WeightSyncError } from '../../errors.js'

/** Noise takes the runtime's cipher only for long messages, so without it a node would start, and fail every join. */
export function requireCipher(): void {
  try {
    crypto.createCipheriv('chacha20-poly1305', Buffer.alloc(32), Buffer.alloc(12), { authTagLength: 16 })
  } catch (cause) {
    const { bun } = process.versions
    const runtime = bun ? `Bun ${bun}` : 'This runtime'
    const remedy = `Run weightsync with Node.js 20.19 or later${bun ? '' : ', and not in FIPS mode'}.`
    throw new WeightSyncError(
      'unsupported_version',
      `${runtime} lacks the cipher ChaCha20-Poly1305, with which members encrypt their connections. ${remedy}`,
      { cause },
    )
  }
}
