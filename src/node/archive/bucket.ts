// All that an archive asks of its storage. buckets/ has a folder and S3, and the simulator has another.

export interface StoredObject {
  key: string
  size: number
  /** By the storage's own clock, so it is compared only with another object's. */
  modified: number
}

/**
 * Keys are relative, with `/`. Each names its content, so two writers never disagree about an object, and no write
 * needs a condition or a lock. What has been put is read and listed at once. Failures have a code and a remedy.
 */
export interface Bucket {
  /** A path, or an s3:// URL. */
  readonly location: string
  /** Nothing, if there is no such object. It may stop reading once it has more than `most` bytes. */
  get(key: string, most: number, signal: AbortSignal): Promise<Uint8Array | undefined>
  /** Durably, and whole or not at all. */
  put(key: string, bytes: Uint8Array, signal: AbortSignal): Promise<void>
  /** One page of all that is below a folder, whose name ends in `/`. `next` leads to the following page. */
  list(folder: string, next: string | undefined, signal: AbortSignal): Promise<{ page: StoredObject[]; next?: string }>
  /** Some names of the folders at the top. */
  folders(signal: AbortSignal): Promise<string[]>
  /** It need not be there. */
  remove(key: string, signal: AbortSignal): Promise<void>
  close(): void
}
