export { type ErrorCode, WeightSyncError } from './errors.js'
export { type Ack, decodeAck } from './framing/ack.js'
export {
  type Checkpoint,
  type CheckpointInput,
  type DeltaInput,
  decodeCheckpoint,
  decodeDelta,
  encodeCheckpoint,
  encodeDelta,
} from './framing/spfc-codec.js'
export type { DType } from './weights/dtypes.js'
export { applyDelta, computeDelta, type TensorDelta } from './weights/numeric-delta.js'
export type { Tensor, Tensors, TensorsInput } from './weights/tensors.js'
