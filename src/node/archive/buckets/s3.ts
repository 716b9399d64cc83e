import type { Readable } from 'node:stream'
import {
  DeleteObjectCommand,
  GetObjectCommand,
  ListObjectsV2Command,
  PutObjectCommand,
  S3Client,
  type S3ClientConfig,
  type S3ServiceException,
} from '@aws-sdk/client-s3'
import { createCredentialChain, fromEnv, fromHttp, fromIni, fromTokenFile } from '@aws-sdk/credential-providers'
import { type ErrorCode, printable, WeightSyncError } from '../../../errors.js'
import { agentOf, proxyFor } from '../../../proxy.js'
import type { Bucket } from '../bucket.js'

const SOCKETS = { keepAlive: true, maxSockets: 64 }

/** The SDK's own chain ends at EC2's metadata address, which is asked only if the user has said so. */
function credentials(): S3ClientConfig['credentials'] {
  if (process.env.AWS_EC2_METADATA_DISABLED === 'false') return undefined
  return createCredentialChain(fromEnv(), fromIni(), fromTokenFile(), async () => fromHttp({})())
}

function explain({ name, $metadata }: Partial<S3ServiceException>, proxy: URL | undefined): [ErrorCode, string] {
  const status = $metadata?.httpStatusCode ?? 0
  const keys = 'AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY'
  if (name === 'CredentialsProviderError')
    return [
      'forbidden',
      `Set ${keys}, or AWS_PROFILE. For an EC2 instance's role, set AWS_EC2_METADATA_DISABLED=false.`,
    ]
  if (proxy && [401, 407].includes(status))
    return ['unreachable', 'Check the user and password in --proxy or HTTPS_PROXY.']
  if (status === 403 || name?.endsWith('Token'))
    return ['forbidden', `Check ${keys}, and that they may list and get objects there, and a writer's put and delete.`]
  if (name === 'NoSuchBucket') return ['not_found', 'Create the bucket, or check its name and AWS_ENDPOINT_URL.']
  if (status === 503 || status === 429) return ['busy', 'It is being tried again, more slowly.']
  if (status === 507) return ['disk_full', 'Free some space there.']
  if (status >= 300 && status < 500) return ['io_error', "Check AWS_REGION, AWS_ENDPOINT_URL and the bucket's name."]
  return ['unreachable', `Check ${proxy ? `the proxy at ${proxy.host}` : 'the network'}, and AWS_ENDPOINT_URL.`]
}

/** A piece is far below the 5 GB of a single PUT, whose signature covers its bytes. The SDK tries each call three times. */
export async function s3Bucket(location: string, given: string | undefined): Promise<Bucket> {
  const [Bucket, ...path] = location.slice('s3://'.length).split('/')
  const prefix = path.map((part) => `${part}/`).join('')
  const { AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL, AWS_REGION, AWS_DEFAULT_REGION } = process.env
  const endpoint = AWS_ENDPOINT_URL_S3 || AWS_ENDPOINT_URL
  const target = URL.parse(endpoint || `https://${Bucket}.s3.amazonaws.com`)
  if (!target || !/^https?:$/.test(target.protocol))
    throw new WeightSyncError('bad_argument', 'AWS_ENDPOINT_URL must begin with https:// or http://.')
  const proxy = given !== undefined || target.protocol === 'https:' ? proxyFor(target, given) : undefined
  const agent = proxy ? await agentOf(proxy, SOCKETS) : SOCKETS
  // Later releases of the SDK need Node 22, which is why package.json pins this one. Users need no warning of that.
  process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED ??= 'true'
  const client = new S3Client({
    // S3 names the bucket's own region in its refusal, and the SDK goes there.
    region: AWS_REGION || AWS_DEFAULT_REGION || 'us-east-1',
    followRegionRedirects: true,
    forcePathStyle: Boolean(endpoint),
    credentials: credentials(),
    defaultsMode: 'standard',
    // Several other stores refuse the checksums that the SDK adds by default.
    requestChecksumCalculation: 'WHEN_REQUIRED',
    responseChecksumValidation: 'WHEN_REQUIRED',
    requestHandler: { httpAgent: agent, httpsAgent: agent, connectionTimeout: 10_000 },
  })
  const fail = (cause: S3ServiceException): never => {
    const [code, remedy] = explain(cause, proxy)
    const reason = cause.name === 'CredentialsProviderError' ? 'there are no keys' : `${cause.name}: ${cause.message}`
    const message = `The archive ${location} cannot be used (${printable(reason.slice(0, 300))}). ${remedy}`
    throw new WeightSyncError(code, message, { cause })
  }
  const list = (input: { Prefix: string; ContinuationToken?: string; Delimiter?: string }, abortSignal: AbortSignal) =>
    client.send(new ListObjectsV2Command({ Bucket, ...input }), { abortSignal }).catch(fail)

  return {
    location,
    async get(key, most, abortSignal) {
      try {
        const { Body } = await client.send(new GetObjectCommand({ Bucket, Key: prefix + key }), { abortSignal })
        const chunks: Buffer[] = []
        let length = 0
        for await (const chunk of Body as Readable) {
          chunks.push(chunk)
          length += chunk.length
          if (length > most) break
        }
        return Buffer.concat(chunks)
      } catch (error) {
        return (error as Error).name === 'NoSuchKey' ? undefined : fail(error as S3ServiceException)
      }
    },
    async put(key, Body, abortSignal) {
      await client.send(new PutObjectCommand({ Bucket, Key: prefix + key, Body }), { abortSignal }).catch(fail)
    },
    async list(folder, ContinuationToken, signal) {
      const { Contents = [], NextContinuationToken } = await list(
        { Prefix: prefix + folder, ContinuationToken },
        signal,
      )
      const page = Contents.map(({ Key = '', Size = 0, LastModified }) => ({
        key: Key.slice(prefix.length),
        size: Size,
        modified: Number(LastModified),
      }))
      return { page, next: NextContinuationToken || undefined }
    },
    async folders(signal) {
      const { CommonPrefixes = [] } = await list({ Prefix: prefix, Delimiter: '/' }, signal)
      return CommonPrefixes.map(({ Prefix = '' }) => Prefix.slice(prefix.length, -1))
    },
    async remove(key, abortSignal) {
      await client
        .send(new DeleteObjectCommand({ Bucket, Key: prefix + key }), { abortSignal })
        .catch((error: S3ServiceException) => error.name === 'NoSuchKey' || fail(error))
    },
    close: () => client.destroy(),
  }
}
