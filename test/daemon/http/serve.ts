import { onTestFinished } from 'vitest'
import { startHttp } from '../../../src/daemon/http/server.js'

/** Markup, an attribute's end, an entity, a label's escapes and a right-to-left override. */
export const ODD_NAME = '<img src=x onerror="window.ran=1">\'&amp;\\\n\u202e</title>'
export const ODD_NAME_SHOWN = '<img src=x onerror="window.ran=1">\'&amp;\\\\u000a\\u202e</title>'

export async function serve(node, { host = '127.0.0.1', port = 0 } = {}) {
  const http = await startHttp(node, { host, port })
  onTestFinished(() => http.close())
  async function get(path, options = {}) {
    const response = await fetch(new URL(path, http.url), options)
    return { status: response.status, headers: response.headers, text: await response.text() }
  }
  /** Each sample by its name and labels, without the prefix. */
  async function metrics() {
    const samples = (await get('metrics')).text.matchAll(/^weightsync_(.*) (\S+)$/gm)
    return Object.fromEntries([...samples].map(([, series, value]) => [series, Number(value)]))
  }
  return { ...http, get, metrics }
}
