import crypto, { type KeyObject, type PrivateKeyInput } from 'node:crypto'
import { syncBuiltinESMExports } from 'node:module'

/**
 * Ed25519 is a seventh of a seed's work. Within one thread, a hash of the public key and the bytes stands in for a
 * signature: it too fails for any other author or content, and no simulated member forges.
 */
export function signByHash(): void {
  const names = new WeakMap<KeyObject, string>()
  const sign = (_: null, bytes: Buffer, key: KeyObject): Buffer => {
    const name = names.get(key) ?? String(key.export({ format: 'jwk' }).x)
    names.set(key, name)
    return Buffer.from(crypto.hash('sha256', name + crypto.hash('sha256', bytes)), 'latin1')
  }
  const verify = (_: null, bytes: Buffer, key: KeyObject, signature: Buffer): boolean =>
    sign(null, bytes, key).equals(signature)
  const { createPrivateKey: real } = crypto
  // OpenSSL takes a millisecond to read PKCS #8, and from a JWK it needs only the seed.
  const createPrivateKey = (given: PrivateKeyInput): KeyObject => {
    if (given.format !== 'der') return real(given)
    const d = Buffer.from(given.key).subarray(-32).toString('base64url')
    return real({ format: 'jwk', key: { kty: 'OKP', crv: 'Ed25519', d, x: d } })
  }
  Object.assign(crypto, { sign, verify, createPrivateKey })
  syncBuiltinESMExports()
}
