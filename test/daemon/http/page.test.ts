import { existsSync } from 'node:fs'
import { delimiter, join } from 'node:path'
import { chromium } from 'playwright-core'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { LOOPBACK, saveModel, scratch, smallModel, startDaemon } from '../../support/daemon.js'
import { f32, joinNode, nudge, randomModel, startNode } from '../../support/nodes.js'
import { ODD_NAME, ODD_NAME_SHOWN, serve } from './serve.js'

const onPath = (process.env.PATH ?? '').split(delimiter).map((folder) => join(folder, 'chromium'))
const executablePath = process.env.CHROMIUM || onPath.find((path) => existsSync(path))

describe.skipIf(!executablePath && process.env.REQUIRE_CHROMIUM !== '1')('in Chromium', () => {
  let browser
  beforeAll(async () => {
    if (!executablePath) throw new Error('REQUIRE_CHROMIUM is set, but chromium is not on PATH and CHROMIUM is unset.')
    const args = ['--disable-gpu', '--disable-quic', '--disable-background-networking', '--disable-component-update']
    browser = await chromium.launch({ executablePath, args })
  })
  afterAll(() => browser?.close())

  /** `faults` has script errors, refusals by the content policy, and requests to anywhere else. */
  async function open(url, options = {}) {
    const page = await browser.newPage(options)
    onTestFinished(() => page.close())
    page.setDefaultTimeout(60_000)
    const faults = []
    page.on('pageerror', (error) => faults.push(error.message))
    page.on('console', (message) => message.type() === 'error' && faults.push(message.text()))
    page.on('request', (request) => request.url().startsWith(url) || faults.push(request.url()))
    await page.goto(url)
    return { page, faults }
  }

  test('the page follows the mesh without a reload', async () => {
    const owner = await startNode()
    const { page, faults } = await open((await serve(owner)).url)
    expect(await page.innerText('#reasons')).toBe('This node holds no model yet.')
    await page.evaluate(() => getSelection().selectAllChildren(document.querySelector('#node code')))

    const follower = await joinNode(owner, 'writer')
    const tensors = randomModel(20_000)
    for (const step of [1, 2, 3]) await owner.model('policy').publish(nudge(tensors, step), { step, wait: true })
    await follower.push(owner.addresses[0], Buffer.from('not weights'))
    await page.waitForSelector('#problems td:has-text("bad_magic")')

    expect(await page.title()).toMatch(/: ready$/)
    expect(await page.innerText('#reasons')).toBe('')
    expect(await page.innerText(`#members tr:has([title="${follower.peer}"])`)).toMatch(
      /writer\s+connected\s+policy v3/,
    )
    const { id, changedElements } = owner.model('policy').version
    expect(await page.innerText('.model tbody tr')).toMatch(new RegExp(`v3 ${id.slice(0, 12)}.*\t${changedElements}\t`))
    const bars = await page.$$eval('rect.sent', (all) => all.map((bar) => bar.getBoundingClientRect().height))
    expect(bars.map((height) => height > 0 && height < bars[0] / 10)).toEqual([false, true, true])
    expect(await page.locator('.dot').count()).toBe(2)
    expect(await page.evaluate(() => String(getSelection()))).toBe(owner.peer)
    expect(faults).toEqual([])
  })

  test('names stay text, both as first sent and as updated', async () => {
    const owner = await startNode()
    const writer = await joinNode(owner, 'writer')
    const { url } = await serve(owner)
    const updated = await open(url)
    await writer.model(ODD_NAME).publish(randomModel(), { wait: true })
    await owner.model(ODD_NAME).pin(1, ODD_NAME)
    await updated.page.waitForSelector('.model td .pill')
    for (const { page, faults } of [updated, await open(url)]) {
      expect(await page.textContent('.model h2')).toBe(ODD_NAME_SHOWN)
      expect(await page.textContent('.model td .pill')).toBe(ODD_NAME_SHOWN)
      expect(await page.textContent('#members bdi')).toBe(ODD_NAME_SHOWN)
      expect(await page.locator('img').count()).toBe(1)
      expect(faults).toEqual([])
    }
  })

  test('it says when the node is gone, and goes on when it is back', async () => {
    const node = await startNode()
    const http = await serve(node)
    const { page } = await open(http.url)
    expect(await page.isVisible('#lost')).toBe(false)
    await http.close()
    await page.waitForSelector('#lost')
    await node.model('policy').publish(randomModel())
    await serve(node, { port: Number(new URL(http.url).port) })
    await page.waitForSelector('#lost', { state: 'hidden' })
    expect(await page.innerText('.model h2')).toBe('policy')
  })

  test('it has a dark scheme, fits a phone, and plots odd histories', async () => {
    const node = await startNode()
    const model = node.model('long'.repeat(100))
    for (const value of [0, 0, 3e38, -3e38, Number.NaN])
      await model.publish(new Map([['weight', f32([value])]]), { allowNonFinite: true })
    const { page, faults } = await open((await serve(node)).url, { viewport: { width: 360, height: 740 } })
    const red = async (colorScheme) => {
      await page.emulateMedia({ colorScheme })
      return page.evaluate(() => Number(/\d+/.exec(getComputedStyle(document.body).backgroundColor)))
    }
    expect(await red('light')).toBeGreaterThan(200)
    expect(await red('dark')).toBeLessThan(50)
    expect(await page.evaluate(() => document.documentElement.scrollWidth)).toBe(360)
    expect(await page.innerHTML('.charts')).not.toMatch(/NaN|Infinity|undefined/)
    expect(faults).toEqual([])
  })

  test('the built daemon serves a page that is live too', async () => {
    const daemon = await startDaemon({ flags: [...LOOPBACK, '--http', '0'] })
    const { page, faults } = await open(daemon.ready.http)
    await daemon.json('publish', 'policy', await saveModel(join(scratch(), 'model.safetensors'), smallModel()))
    expect(await page.innerText('.model h2')).toBe('policy')
    expect(faults).toEqual([])
  })
})
