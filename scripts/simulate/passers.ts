// node dist/scripts/simulate/passers.js [MEMBERS]: what is left of ephemeral members that have come and gone.
import '../../src/node/libp2p/node20.js'
import { footprintAroundPassers } from './crowd.js'
import { signByHash } from './signatures.js'

signByHash()
console.table(await footprintAroundPassers(Number(process.argv[2] ?? 5000)))
