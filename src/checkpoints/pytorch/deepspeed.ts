// Tells a whole model from one rank's share of it, in the files of DeepSpeed and Megatron.
import { basename } from 'node:path'
import type { WeightSyncError } from '../../errors.js'
import type { TensorSpec } from '../../weights/tensors/layout.js'
import { unsupported } from '../refusals.js'
import { entriesOf, itemsOf, lookUp, type PyValue } from './python-values.js'

export const MODEL_STATES_FILE = 'mp_rank_00_model_states.pt'

const SPLITS = {
  zero3:
    'it is a ZeRO-3 checkpoint, whose model states are empty placeholders; ' +
    'consolidate it with `python zero_to_fp32.py RUN_FOLDER OUT_FOLDER`, and use OUT_FOLDER.',
  pipeline:
    'it is a pipeline-parallel checkpoint, with its layers in separate files; ' +
    'consolidate it by loading it into a PipelineModule with num_stages=1 and saving its state_dict().',
  tensor:
    "it is a tensor-parallel checkpoint, in which each file holds one rank's slice; consolidate it with " +
    "your framework's converter or, under AutoTP, call engine._consolidated_16bit_state_dict() on every rank " +
    'and save the result of rank 0.',
  experts:
    'it is a mixture-of-experts checkpoint, with its experts in separate files; ' +
    'consolidate it by loading it with ep_size=1 and saving the state_dict() of the model.',
}

const FILE_NAMES: [RegExp, keyof typeof SPLITS][] = [
  [/^zero_pp_rank_\d+_mp_rank_\d+_model_states\.pt$/, 'zero3'],
  [/^layer_\d+(-model_\d+)?-model_states\.pt$/, 'pipeline'],
  [/^(layer_\d+_)?expert_\d+_mp_rank_\d+_model_states\.pt$/, 'experts'],
  [/^mp_rank_0*[1-9]\d*_model_states\.pt$/, 'tensor'],
]

/** The refusal that a folder with these files has earned, if any. */
export function splitByNames(names: readonly string[]): WeightSyncError | undefined {
  const found = FILE_NAMES.find(([pattern]) => names.some((name) => pattern.test(name)))
  return found && unsupported(SPLITS[found[1]])
}

export function isDeepSpeed(root: PyValue): boolean {
  return entriesOf(root).has('module') && ['ds_version', 'mp_world_size'].some((key) => entriesOf(root).has(key))
}

function splitOf(root: PyValue): keyof typeof SPLITS | undefined {
  const number = (...keys: string[]): number => {
    const value = lookUp(root, ...keys)
    return typeof value === 'number' ? value : 0
  }
  if (number('args', 'pipeline_model_parallel_size') > 1) return 'pipeline'
  if (number('args', 'tensor_model_parallel_size') > 1) return 'tensor'
  if (!isDeepSpeed(root)) return undefined
  if (number('ds_config', 'zero_optimization', 'stage') === 3) return 'zero3'
  if (entriesOf(root).get('module') === null) return 'pipeline'
  if (number('mp_world_size') > 1 || number('ds_config', 'tensor_parallel', 'autotp_size') > 1) return 'tensor'
  return itemsOf(lookUp(root, 'num_experts')).length > 0 ? 'experts' : undefined
}

/** Refuses a file that says, by its content or by a name that DeepSpeed gave it, that it is only a part. */
export function checkWhole(root: PyValue, path: string): void {
  const split = splitOf(root)
  const error = split ? unsupported(SPLITS[split]) : splitByNames([basename(path)])
  if (error) throw error
}

/** A model that is saved in any format while ZeRO-3 has it partitioned has the shape [0] for its weights. */
export function checkNoPlaceholders(tensors: readonly TensorSpec[]): void {
  const weights = tensors.filter(({ name }) => name.endsWith('.weight'))
  const empty = weights.filter(({ shape }) => shape.length === 1 && shape[0] === 0)
  if (empty.length > 1 && empty.length >= weights.filter(({ shape }) => shape.length > 1).length) {
    throw unsupported(SPLITS.zero3)
  }
}
