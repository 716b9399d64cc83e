export { loadWeights, saveWeights } from './checkpoints/weights-file.js'
export { type ErrorCode, WeightSyncError } from './errors.js'
export type { Ack } from './framing/ack.js'
export type {
  AckOptions,
  Channel,
  ContributeOptions,
  Contribution,
  Cutoff,
  CutoffOptions,
  Deleted,
  Lease,
  LogEntry,
  Model,
  NodeOptions,
  NodeStatus,
  Problem,
  Progress,
  Promoted,
  PromoteOptions,
  Promotion,
  Published,
  PublishOptions,
  Role,
  Round,
  RoundPolicy,
  ServiceOptions,
  Version,
  VersionEvent,
  VersionRef,
  View,
  WeightSync,
  WeightSyncNode,
} from './node/api.js'
export { createNode, weightsync } from './node/create-node.js'
export { openSharedModel, type SharedModel } from './node/model/shared-model.js'
export type { DType } from './weights/dtypes.js'
export { type MergeOptions, type MergeResult, type MergeStrategy, merge } from './weights/merge.js'
export type { Tensor, Tensors, TensorsInput } from './weights/tensors.js'
