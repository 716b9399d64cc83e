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
export type { ArrayOf, DType, TypedArray } from './weights/tensors/dtypes.js'
export { applyDelta, computeDelta, type TensorDelta } from './weights/tensors/numeric-delta.js'
export type {
  Tensor,
  TensorInput,
  Tensors,
  TensorsInput,
  TypedTensor,
  TypedTensors,
} from './weights/tensors/tensors.js'
