// All that the fuzzer takes from src/history and src/node.

export { decodeLayout, encodeLayout } from '../../src/history/content/layout-piece.js'
export { readForm } from '../../src/history/format-1/records.js'
export { Authority } from '../../src/history/records/authority.js'
export { keyFromSeed, signerOf } from '../../src/history/records/keys.js'
export {
  admissionSchema,
  cardSchema,
  grantSchema,
  reportSchema,
  rosterSchema,
} from '../../src/history/records/member-records.js'
export {
  contributionSchema,
  receiptSchema,
  snapshotSchema,
  versionSchema,
} from '../../src/history/records/model-records.js'
export { canonicalBytes, checkSignature, idOf, Signer, sha256 } from '../../src/history/records/record.js'
export { channelSchema, deletionSchema, policySchema } from '../../src/history/records/rules.js'
export { checkAttested } from '../../src/history/verify/attestation.js'
export { peerOfAddress } from '../../src/node/members/addresses.js'
export { describeTicket, parseTicket, redeem } from '../../src/node/members/tickets.js'
export { MESSAGES } from '../../src/node/mesh/messages.js'
