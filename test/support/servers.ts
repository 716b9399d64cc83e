// Real servers on loopback: nginx and tinyproxy from Debian, and MinIO from conda-forge. Each ends with its test.
import { execFileSync, spawn, spawnSync } from 'node:child_process'
import { once } from 'node:events'
import { writeFileSync } from 'node:fs'
import { connect, createServer } from 'node:net'
import { join } from 'node:path'
import { setTimeout } from 'node:timers/promises'
import { onTestFinished } from 'vitest'
import { scratch } from './daemon.js'

/** CI sets REQUIRE_SERVERS, so that a test cannot be skipped there. */
export const lacks = (...programs) =>
  !process.env.REQUIRE_SERVERS && programs.some((program) => spawnSync(program, ['-h']).error)

export async function freePort() {
  const server = createServer().listen(0, '127.0.0.1')
  await once(server, 'listening')
  const { port } = server.address()
  await once(server.close(), 'close')
  return port
}

/** None of them says when it listens. */
async function serve(program, args, isUp, env = {}) {
  const child = spawn(program, args, { env: { PATH: process.env.PATH, ...env }, stdio: ['ignore', 'pipe', 'pipe'] })
  let said = ''
  for (const stream of [child.stdout, child.stderr]) stream.on('data', (text) => (said += text))
  const ended = once(child, 'exit')
  const stop = () => child.kill('SIGKILL') && ended
  onTestFinished(stop)
  while (!(await isUp().catch(() => false))) {
    if (child.exitCode !== null) throw new Error(`${program} has ended: ${said}`)
    await setTimeout(20)
  }
  return { stop, said: () => said }
}

const listensOn = (port) => () => {
  const socket = connect(port, '127.0.0.1')
  return once(socket, 'connect').finally(() => socket.destroy())
}

/** For localhost, and its own authority. */
export function certificate() {
  const [cert, key] = ['cert.pem', 'key.pem'].map((name) => join(scratch(), name))
  const subject = ['-subj', '/CN=localhost', '-addext', 'subjectAltName=DNS:localhost,IP:127.0.0.1']
  const curve = ['-newkey', 'ec', '-pkeyopt', 'ec_paramgen_curve:P-256']
  execFileSync('openssl', ['req', '-x509', ...curve, '-nodes', '-keyout', key, '-out', cert, ...subject], {
    stdio: 'ignore',
  })
  return { cert, key }
}

/** `location` is the block of docs/proxies.md. */
export async function nginx(port, { cert, key }, location) {
  const dir = scratch()
  const temporary = ['client_body', 'proxy', 'fastcgi', 'uwsgi', 'scgi'].map(
    (kind) => `${kind}_temp_path ${dir}/${kind};`,
  )
  writeFileSync(
    join(dir, 'nginx.conf'),
    `daemon off; master_process off; pid ${dir}/pid; events {}
    http { access_log off; ${temporary.join(' ')}
      server { listen 127.0.0.1:${port} ssl; ssl_certificate ${cert}; ssl_certificate_key ${key}; ${location} } }`,
  )
  return serve('nginx', ['-e', 'stderr', '-c', join(dir, 'nginx.conf')], listensOn(port))
}

/** It opens tunnels only to these ports. */
export async function tinyproxy(password, ...ports) {
  const [config, port] = [join(scratch(), 'tinyproxy.conf'), await freePort()]
  const lines = [`Port ${port}`, 'Listen 127.0.0.1', 'Timeout 60', 'LogLevel Connect', `BasicAuth worker ${password}`]
  writeFileSync(config, `${[...lines, ...ports.map((each) => `ConnectPort ${each}`)].join('\n')}\n`)
  return { port, ...(await serve('tinyproxy', ['-d', '-c', config], listensOn(port))) }
}

/** With a bucket `models`. `env` is what a client needs, and nothing of the developer's own. */
export async function minio() {
  const [dir, port] = [scratch(), await freePort()]
  const endpoint = `http://127.0.0.1:${port}`
  const [accessKeyId, secretAccessKey] = ['tester', 'secret-of-the-tester']
  const own = {
    MINIO_ROOT_USER: accessKeyId,
    MINIO_ROOT_PASSWORD: secretAccessKey,
    MINIO_UPDATE: 'off',
    MINIO_BROWSER: 'off',
    HOME: dir,
  }
  const isUp = async () => (await fetch(`${endpoint}/minio/health/cluster`)).ok
  const start = () =>
    serve('minio', ['server', '--quiet', '--address', `127.0.0.1:${port}`, join(dir, 'data')], isUp, own)
  const server = await start()
  const { S3 } = await import('@aws-sdk/client-s3')
  const client = new S3({
    endpoint,
    region: 'us-east-1',
    forcePathStyle: true,
    credentials: { accessKeyId, secretAccessKey },
  })
  onTestFinished(() => client.destroy())
  await client.createBucket({ Bucket: 'models' })
  const env = {
    ...{ AWS_ENDPOINT_URL: endpoint, AWS_ACCESS_KEY_ID: accessKeyId, AWS_SECRET_ACCESS_KEY: secretAccessKey },
    ...{ AWS_PROFILE: '', AWS_ENDPOINT_URL_S3: '', AWS_SESSION_TOKEN: '', AWS_EC2_METADATA_DISABLED: 'true' },
    ...{ AWS_CONFIG_FILE: join(dir, 'none'), AWS_SHARED_CREDENTIALS_FILE: join(dir, 'none') },
  }
  return { ...server, start, port, client, env }
}
