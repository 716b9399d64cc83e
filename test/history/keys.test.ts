import { generateKeyPair, generateKeyPairFromSeed } from '@libp2p/crypto/keys'
import { peerIdFromPrivateKey } from '@libp2p/peer-id'
import { expect, test } from 'vitest'
import { keyFromSeed, signerOf, verifierOf } from '../../src/history/records/keys.js'
import { noise } from '../weights/codec-samples.js'

test.each([1, 2, 3])("seed %i gives libp2p's key", async (seed) => {
  const bytes = noise(32, seed)
  expect(keyFromSeed(bytes).equals(await generateKeyPairFromSeed('Ed25519', bytes))).toBe(true)
})

test.each(['Ed25519', 'secp256k1'] as const)("%s signatures are libp2p's, both ways", async (type) => {
  const [key, other] = [await generateKeyPair(type), await generateKeyPair(type)]
  const bytes = noise(700, 1)
  const verify = verifierOf(String(peerIdFromPrivateKey(key)))
  expect(await key.publicKey.verify(bytes, await signerOf(key)(bytes))).toBe(true)
  expect(await verify(bytes, await key.sign(bytes))).toBe(true)
  expect(await verify(bytes.subarray(1), await key.sign(bytes))).toBe(false)
  expect(await verify(bytes, await other.sign(bytes))).toBe(false)
})
