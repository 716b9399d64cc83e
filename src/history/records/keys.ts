// libp2p's keys, ready to use. It imports an Ed25519 key into OpenSSL anew for every signature, which doubles the cost.

import { createPrivateKey, createPublicKey, type JsonWebKey, sign, verify } from 'node:crypto'
import { privateKeyFromRaw } from '@libp2p/crypto/keys'
import type { PrivateKey, PublicKey } from '@libp2p/interface'
import { peerIdFromString } from '@libp2p/peer-id'
import { LRUCache } from 'lru-cache'

type Sign = (bytes: Uint8Array) => Uint8Array | Promise<Uint8Array>
type Verify = (bytes: Uint8Array, signature: Uint8Array) => boolean | Promise<boolean>

const SEED_BYTES = 32
/** RFC 8410: what comes before the seed in PKCS #8. */
const PKCS8_START = Buffer.from('302e020100300506032b657004220420', 'hex')

const verifiers = new LRUCache<string, Verify>({ max: 4096 })

const encode = (bytes: Uint8Array): string => Buffer.from(bytes).toString('base64url')
const jwkOf = ({ raw }: PublicKey): JsonWebKey => ({ kty: 'OKP', crv: 'Ed25519', x: encode(raw) })

export function signerOf(key: PrivateKey): Sign {
  if (key.type !== 'Ed25519') return (bytes) => key.sign(bytes)
  const jwk = { ...jwkOf(key.publicKey), d: encode(key.raw.subarray(0, SEED_BYTES)) }
  const imported = createPrivateKey({ format: 'jwk', key: jwk })
  return (bytes) => sign(null, bytes, imported)
}

function makeVerifier(key: PublicKey | undefined): Verify {
  if (key?.type !== 'Ed25519') return (bytes, signature) => key?.verify(bytes, signature) ?? false
  const imported = createPublicKey({ format: 'jwk', key: jwkOf(key) })
  return (bytes, signature) => verify(null, bytes, imported, signature)
}

/** Throws if `peer` is no peer id. */
export function verifierOf(peer: string): Verify {
  const verifier = verifiers.get(peer) ?? makeVerifier(peerIdFromString(peer).publicKey)
  verifiers.set(peer, verifier)
  return verifier
}

/** libp2p's `generateKeyPairFromSeed` makes the same key, after 30 ms of filling tables. */
export function keyFromSeed(seed: Uint8Array): PrivateKey {
  const key = createPrivateKey({ format: 'der', type: 'pkcs8', key: Buffer.concat([PKCS8_START, seed]) })
  const publicKey = Buffer.from(key.export({ format: 'jwk' }).x as string, 'base64url')
  return privateKeyFromRaw(new Uint8Array([...seed, ...publicKey]))
}
