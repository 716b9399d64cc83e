import { expect, test } from 'vitest'
import { withNames } from '../../src/daemon/log/peer-names.js'

const [named, stranger] = ['a', 'b'].map((letter) => `12D3KooW${letter.repeat(44)}`)
const names = new Map([[named, '$&`x`']])

test.each([
  [`${named} sent nothing.`, `$&\`x\` (${named}) sent nothing.`],
  [`${stranger} sent nothing.`],
  [`Run \`weightsync allow ${named}\`.`],
  [`Push to /ip4/127.0.0.1/tcp/1/p2p/${named}.`],
])('a peer is named, but not in what is to be copied: %s', (message, expected = message) => {
  expect(withNames(message, names)).toBe(expected)
})

test('a peer is not named twice', () => {
  const message = `gpu-1 (${named}) is behind.`
  expect(withNames(message, new Map([[named, 'gpu-1']]))).toBe(message)
  expect(withNames(message, new Map([[named, 'gpu-1']]), { isShort: true })).toBe('gpu-1 (…aaaaaaaa) is behind.')
})
