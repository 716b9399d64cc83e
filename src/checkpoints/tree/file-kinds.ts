// What the name of a file in a model's folder says of it.
import { posix } from 'node:path'

export const SHARD = /-\d+-of-\d+(\.\w+)+$/
const INDEX = /^(.+)\.(safetensors|bin|pt|pth)(\.\w+)?\.index(\.\w+)?\.json$/i
const PARSED = /\.(safetensors|pt|pth|bin|ckpt|tar|spfc)$/i
const UNPARSED =
  /\.(gguf|ggml|onnx|onnx[._]data|ort|tflite|pb|h5|hdf5|keras|msgpack|ot|npz|npy|pte|pt2|engine|plan|mlmodel|nemo|pdparams|pkl|joblib)$/i
/** The libraries that read these names read the same weights as safetensors too. */
const LIBRARY_BIN = /^(pytorch_model|diffusion_pytorch_model|adapter_model)(\.\w+)?\.bin$/
const LIBRARY_STEMS = ['model', 'adapter_model', 'diffusion_pytorch_model']
const LIBRARY_FILE = new RegExp(`^(${LIBRARY_STEMS.join('|')})(\\.\\w+)?\\.safetensors$`)
const COMPANION =
  /\.(json|txt|model|jinja|tiktoken|spm|bpe|codes|vocab|ya?ml|toml|py|md)$|\.model\.v\d+$|^(license|notice)$/i
const TRAINING_STATE =
  /^(optim(izer)?|(lr_)?scheduler|(grad_)?scaler|training_args|rng_state|random_states|sampler|dl_state_dict|custom_checkpoint|extra_state)([-_.].*)?\.(pt|pth|bin|ckpt|safetensors)$|^(random_states|custom_checkpoint)_\d+\.pkl$|optim_states\.pt$|^(trainer_state\.json|zero_to_\w+\.py|latest)$|\.distcp$|^__\d+\.metadata$/
const LOG = /^events\.out\.tfevents\.|\.(log|out|err|pyc|lock|bak|swp)$|[._-](te?mp|part|partial|incomplete)$|~$/i
const DATA =
  /\.(jsonl|csv|tsv|parquet|arrow|tfrecords?|sqlite|db|ipynb|png|jpe?g|gif|webp|svg|pdf|wav|mp3|flac|ogg|mp4|mov|webm|zip|t?gz|zst|xz|bz2|7z)$/i
/** Beside these, secrets.ts judges by content. */
const SECRET =
  /\.(pem|key|p12|pfx|jks|keystore|kdbx|env)$|^id_(rsa|dsa|ecdsa|ed25519)|^((hf_)?token|credentials|secrets?|passwords?)(\.(txt|json|ya?ml|toml|ini))?$/i
const NEEDED =
  /^((adapter|generation|tokenizer|(pre)?processor|scheduler|quantize|sentence_bert)_)?config\.json$|^(tokenizer|vocab|merges|special_tokens_map|added_tokens|chat_template|model_index|modules|params)\.(json|txt|model|jinja)$|^(modeling|configuration|tokenization|(image_)?processing)_\w+\.py$/
const CHECKPOINT = /(^|[^a-z])(checkpoint|ckpt|step|iter|iteration|epoch|ep)s?[-_=]?\d|^\d+(\.\w+)?$/i
const RANK = /(rank[-_]?|consolidated\.)(\d+)/
const ALIAS = /(^|[^a-z])(best|last|latest|final)([^a-z]|$)/i

export type Reason = 'hidden' | 'state' | 'log' | 'data' | 'secret' | 'node' | 'checkpoint'

export const isIndex = (name: string): boolean => INDEX.test(name)
export const isCompanion = (name: string): boolean => COMPANION.test(name)
export const isUnparsedWeights = (name: string): boolean => UNPARSED.test(name)
/** Where Accelerate and the Trainer save a model that FSDP has sharded. */
export const isFsdpModel = (name: string): boolean => /^pytorch_model_fsdp_\d+$/.test(name)
export const isLibraryFile = (path: string): boolean => LIBRARY_FILE.test(posix.basename(path))
/** Without it, a library would fail to load the model, or would load another. */
export const isNeededToLoad = (path: string): boolean => NEEDED.test(posix.basename(path))
/** By the names in it. */
export const isDataFolder = (names: string[]): boolean =>
  names.includes('format') && ['key', 'membership', 'pieces'].some((name) => names.includes(name))

/** Whether a file's name suggests weights that we read, or their index. */
export const looksLikeWeights = (name: string): boolean =>
  (PARSED.test(name) || isIndex(name)) && reasonAgainstFile(name) === undefined

/** `checkpoint-500`, `epoch=3.ckpt` or `best.pt`. */
export const namesACheckpoint = (name: string): boolean => CHECKPOINT.test(name) || isAlias(name)
export const isAlias = (name: string): boolean => ALIAS.test(name)

/** Those that are each one rank's part of a model. A lone `rank_16` is more likely a LoRA's. */
export function rankShares(paths: readonly string[]): string[] {
  const unranked = (path: string): string => path.replace(RANK, '$1#')
  const rankIs = (rank: number): Set<string> =>
    new Set(paths.filter((path) => Number(RANK.exec(path)?.[2]) === rank).map(unranked))
  const [first, second] = [rankIs(0), rankIs(1)]
  return paths.filter(
    (path) => /world_size_(?!1_)\d+_rank_\d/.test(path) || (first.has(unranked(path)) && second.has(unranked(path))),
  )
}

export function reasonAgainstFile(name: string): Reason | undefined {
  if (name.startsWith('.')) return 'hidden'
  if (SECRET.test(name)) return 'secret'
  if (TRAINING_STATE.test(name)) return 'state'
  if (LOG.test(name)) return 'log'
  return DATA.test(name) ? 'data' : undefined
}

export function reasonAgainstFolder(name: string): Reason | undefined {
  if (name.startsWith('.')) return 'hidden'
  if (/^(runs|logs?|wandb|mlruns|tensorboard|lightning_logs|node_modules|__pycache__|venv|_?te?mp)$/.test(name))
    return 'log'
  if (/^(global_step\d+|optim(izer)?(_\d+)?)$/.test(name) || isFsdpModel(name)) return 'state'
  return CHECKPOINT.test(name) || /^(checkpoints?|best|last|latest|final)(_model|[-_]checkpoint)?$/.test(name)
    ? 'checkpoint'
    : undefined
}

/** The name that an index's weights would have in one file. */
export function unsharded(name: string): string {
  const [, stem, extension, before = '', after = ''] = INDEX.exec(name) ?? []
  return stem === undefined ? name.replace(/-\d+-of-\d+(?=(\.\w+)+$)/, '') : `${stem}${before}${after}.${extension}`
}

/** The name under which a file of weights, or an index, is rebuilt as safetensors, if what loads it would load that. */
export function safetensorsName(name: string): string | undefined {
  const whole = unsharded(name)
  if (whole.endsWith('.safetensors')) return whole
  return LIBRARY_BIN.test(whole) ? whole.replace(/^pytorch_/, '').replace(/bin$/, 'safetensors') : undefined
}

export const stemOf = (name: string): string => unsharded(name).replace(/\.onnx\.data$|\.\w+$/, '')

/** Whether a file is, by its name, the weights of `twin` in another format. */
export function isCopyOf(name: string, twin: string): boolean {
  const [stem, twinStem] = [name.replace(/\.index\.json$/, ''), twin].map(stemOf)
  if (stem.replace(/(^|_)(pytorch|tf|flax|rust)_model/, '$1model') === twinStem || stem === twinStem) return true
  if (twinStem === 'model' && /^consolidated\b/.test(name)) return true
  return (
    /\.(onnx|onnx[._]data|gguf|tflite)$/.test(name) && ['-', '_', '.'].some((mark) => stem.startsWith(twinStem + mark))
  )
}

/** Smaller is likelier to be the model: Transformers' names, then PEFT's and Diffusers', then their variants. */
export function rankAsMain(name: string): number {
  const [, stem, variant] = LIBRARY_FILE.exec(name) ?? []
  return stem === undefined ? Infinity : LIBRARY_STEMS.indexOf(stem) + (variant ? LIBRARY_STEMS.length : 0)
}
