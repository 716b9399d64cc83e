import { resolve } from 'node:path'
import { WeightSyncError } from '../../../errors.js'
import type { Bucket } from '../bucket.js'

/** An absolute path, or an s3:// URL with no slash at its end. The refusal does not repeat it, as it may hold keys. */
export function parseArchive(given: string): string {
  const text = typeof given === 'string' ? given.trim() : ''
  const [, bucket, path = ''] = /^s3:\/\/([\w.-]+)(\/[^\p{Cc}?]*)?$/iu.exec(text) ?? []
  const parts = path.split('/').filter(Boolean)
  if (bucket && !parts.some((part) => /^\.\.?$/.test(part))) return `s3://${[bucket, ...parts].join('/')}`
  if (text !== '' && !/^[a-z][a-z\d+]+:\//i.test(text)) return resolve(text)
  throw new WeightSyncError(
    'bad_argument',
    "An archive is a folder's path, or s3://BUCKET/PREFIX. For another store than AWS, set AWS_ENDPOINT_URL too.",
  )
}

/** It contacts nobody yet. The S3 client is loaded only for an s3:// URL. */
export async function openBucket(archive: string, proxy: string | undefined): Promise<Bucket> {
  const location = parseArchive(archive)
  if (location.startsWith('s3://')) return (await import('./s3.js')).s3Bucket(location, proxy)
  return (await import('./folder.js')).folderBucket(location)
}
