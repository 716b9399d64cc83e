// All that the fuzzer takes from src/history and src/node.
export { checkAttested } from '../../src/history/attestation.js'
export { Authority } from '../../src/history/authority.js'
export { keyFromSeed, signerOf } from '../../src/history/keys.js'
export {
  admissionSchema,
  cardSchema,
  grantSchema,
  policySchema,
  reportSchema,
  rosterSchema,
} from '../../src/history/member-records.js'
export { contributionSchema, receiptSchema, snapshotSchema, versionSchema } from '../../src/history/model-records.js'
export { decodeLayout, encodeLayout } from '../../src/history/payload.js'
export { canonicalBytes, checkForm, checkSignature, idOf, Signer, sha256 } from '../../src/history/record.js'
export { peerOfAddress } from '../../src/node/addresses.js'
export { MESSAGES } from '../../src/node/messages.js'
export { describeTicket, parseTicket, redeem } from '../../src/node/tickets.js'
