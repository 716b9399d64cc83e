import './web-types.js'

export {
  type FileProgress,
  type LoadedWeights,
  type LoadOptions,
  loadWeights,
  type SaveOptions,
  saveWeights,
} from './checkpoints/weights-file.js'
export { type ErrorCode, WeightSyncError } from './errors.js'
export type { Ack } from './framing/ack.js'
export type * from './node/api.js'
export { createNode, weightsync } from './node/create-node.js'
export type { Components } from './node/libp2p/start.js'
export { openSharedModel, type SharedModel } from './node/model/shared-model.js'
export {
  type MergeContribution,
  type MergeOptions,
  type MergeResult,
  type MergeStrategy,
  merge,
} from './weights/merge/merge.js'
export type { ArrayOf, DType, TypedArray } from './weights/tensors/dtypes.js'
export type {
  Tensor,
  TensorInput,
  Tensors,
  TensorsInput,
  TypedTensor,
  TypedTensors,
} from './weights/tensors/tensors.js'
