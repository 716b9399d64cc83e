import { existsSync } from 'node:fs'
import { delimiter, join } from 'node:path'
import { chromium } from 'playwright-core'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { joinDaemon, LOOPBACK, saveModel, scratch, smallModel, startDaemon } from '../../support/daemon.js'
import { f32, joinNode, nudge, randomModel, startNode } from '../../support/nodes.js'
import { ENGINE_FAILURE, memberOf, SOON, servingFleet } from './fleet.js'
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
    expect(await page.innerText('#reasons .what')).toBe('This node holds no model yet.')
    await page.evaluate(() => getSelection().selectAllChildren(document.querySelector('#node code')))

    const follower = await joinNode(owner, 'writer')
    const tensors = randomModel(20_000)
    for (const step of [1, 2, 3]) await owner.model('policy').publish(nudge(tensors, step), { step, wait: true })
    await follower.push(owner.addresses[0], Buffer.from('not weights'))
    await page.waitForSelector('#problems td:has-text("bad_magic")')

    expect(await page.title()).toMatch(/: ready$/)
    expect(await page.innerText('#reasons')).toBe('')
    expect(await page.innerText(`#members tr:has-text("${follower.peer}")`)).toMatch(
      /writer\s+connected\s+head\s+policy v3/,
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
    const name = '<img/src=x/onerror="window.ran=1">`&amp;`'
    const writer = await joinNode(owner, 'writer', { name })
    const { url } = await serve(owner)
    const updated = await open(url)
    await writer.model(ODD_NAME).publish(randomModel(), { wait: true })
    await owner.model(ODD_NAME).pin(1, ODD_NAME)
    await updated.page.waitForSelector('.model td .pill')
    for (const { page, faults } of [updated, await open(url)]) {
      expect(await page.textContent('.model h2')).toBe(ODD_NAME_SHOWN)
      expect(await page.textContent('.model td .pill')).toBe(ODD_NAME_SHOWN)
      expect(await page.textContent('#members .pill bdi')).toBe(ODD_NAME_SHOWN)
      expect(await page.textContent('#members b bdi')).toBe(name)
      expect(await page.textContent('.model td bdi')).toBe(name)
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
    expect([await page.title(), await page.innerText('#node .pill')]).toEqual([
      expect.stringMatching(/: not answering$/),
      'not answering',
    ])
    await node.model('policy').publish(randomModel())
    await serve(node, { port: Number(new URL(http.url).port) })
    await page.waitForSelector('#lost', { state: 'hidden' })
    expect(await page.innerText('.model h2')).toBe('policy')
    expect(await page.title()).toMatch(/: ready$/)
    // A link that is cut gives no error.
    await page.route('**/*', () => {})
    await page.waitForSelector('#node .pill.bad:text-is("not answering")')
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

  const PHONE = { viewport: { width: 390, height: 844 } }
  const NARROW = { viewport: { width: 320, height: 640 } }
  /** For a look at the page: SCREENSHOTS names a folder. */
  async function shoot(page, name) {
    const folder = process.env.SCREENSHOTS
    if (folder) await page.screenshot({ path: join(folder, `${name}.png`), fullPage: true })
  }
  /** Elements that reach past the side of the screen. */
  const offScreen = (page) =>
    page.$$eval('main *', (all) =>
      all.filter((each) => each.getBoundingClientRect().right > innerWidth).map((each) => each.outerHTML.slice(0, 80)),
    )

  test('it leads with who fails or is gone, and shows channels, holds and an old rollback', async () => {
    const { trainer, stable } = await servingFleet()
    const { page, faults } = await open((await serve(trainer)).url, PHONE)
    expect(await page.innerText('#node')).toMatch(/trainer\s+ready, 1 to look at/)
    expect(await page.innerText('#reasons li')).toMatch(
      new RegExp(`canary-1 …\\w{8} is at version 1 of "policy", .* names version 12.*${ENGINE_FAILURE}`, 's'),
    )
    expect(await page.innerText('#reasons .when')).toMatch(/for \d+[sm]/)
    expect(await page.locator('.channel').allInnerTexts()).toEqual([
      expect.stringMatching(/canary is at v12, promoted by trainer .* Live on no machine. Not on canary-1/),
      expect.stringMatching(/stable is at v8, moved back from v9 by trainer .* Live on serve-1/),
    ])
    expect(await page.innerText('.hold')).toContain('eval-1')
    expect(await page.innerText('.rollback')).toMatch(/v5 restored the weights of v3, by trainer/)

    await stable.stop()
    expect(await page.innerText('#reasons li:has-text("serve-1")')).toMatch(/is gone.*shut down/s)
    expect(await page.innerText('#members tr:has-text("serve-1")')).toMatch(/stopped.*last had\s+policy v8/s)
    await page.click('summary')
    expect(await offScreen(page)).toEqual([])
    expect(faults).toEqual([])
  })

  test('a node that is revoked, or whose peers are gone, is not green', async () => {
    const owner = await startNode()
    const [revoked, left] = [await joinNode(owner), await joinNode(owner)]
    await owner.model('policy').publish(randomModel(), { wait: true })
    const http = await serve(revoked)
    const [first, second] = [await open(http.url), await open((await serve(left)).url)]
    await owner.revoke(revoked.peer)
    await first.page.waitForSelector('#node .pill.bad:text-is("revoked")')
    expect(await http.metrics()).toMatchObject({ shut_out: 1, ready: 1 })
    await expect.poll(() => memberOf(left, revoked), SOON).toBeUndefined()
    await owner.stop()
    await second.page.waitForSelector('#node .pill.bad:text-is("cut off")')
    for (const { page } of [first, second]) expect(await page.innerText('.model .pill')).toBe('may be out of date')
  })

  test('a member that falls silent with its connection open is not shown as live', async () => {
    const owner = await startDaemon({ flags: [...LOOPBACK, '--http', '0'] })
    const follower = await joinDaemon(owner, { flags: ['--name', 'gpu-1', '--channel', 'stable'] })
    await owner.json('publish', 'policy', await saveModel(join(scratch(), 'model.safetensors'), smallModel()))
    await owner.json('promote', 'policy', 'stable', '--wait')
    const { page } = await open(owner.ready.http)
    await page.waitForSelector('#node .pill.good')
    expect(await page.innerText('.channel')).toMatch(/Live on gpu-1/)
    follower.child.kill('SIGSTOP')
    onTestFinished(() => void follower.child.kill('SIGCONT'))
    await page.waitForSelector('#node .pill.warn')
    const text = await page.innerText('main')
    expect(text).toMatch(/gpu-1 …\w+ does not answer/)
    expect(text).toMatch(/not answering.*last had\s+policy v1.*may be out of date/s)
    expect(text).toMatch(/Live on no machine that answers.\s+No answer from gpu-1/)
    follower.child.kill('SIGCONT')
    await page.waitForSelector('#node .pill.good')
  })

  test('the keyboard reaches the last of 30 models, and keeps its place as the page updates', async () => {
    const owner = await startNode()
    const follower = await joinNode(owner, 'reader', { name: 'gpu-1' })
    for (let at = 1; at <= 30; at++) await owner.model(`model-${at}`).publish(randomModel(20))
    const last = owner.model('model-30')
    const tensors = randomModel(20)
    for (let step = 2; step <= 7; step++) await last.publish(nudge(tensors, step))
    const version = await follower.model('model-30').waitFor(7)
    const { page, faults } = await open((await serve(owner)).url, PHONE)
    const focused = () => page.evaluate(() => document.activeElement.textContent)
    const tabTo = async (text) => {
      for (let presses = 0; presses < 80 && (await focused()) !== text; presses++) await page.keyboard.press('Tab')
      expect(await focused()).toBe(text)
    }
    await tabTo('model-30')
    follower.model('model-30').attach().fails(version, ENGINE_FAILURE)
    expect(await page.innerText('#reasons li:has-text("not_serving")')).toMatch(/gpu-1 .*"model-30"/)
    expect(await page.innerText('#members .pill.bad')).toBe('model-30 no version · not_serving')
    expect(await offScreen(page)).toEqual([])

    await page.keyboard.press('Enter')
    await page.waitForSelector('.model h2:has-text("model-30")')
    await tabTo('Earlier versions')
    await page.keyboard.press('Enter')
    await last.publish(nudge(tensors, 8))
    await page.waitForSelector('.model header:has-text("v8")')
    expect(await page.innerText('details tbody tr:last-child')).toMatch(/^v1 /)
    expect(await page.isVisible('details table')).toBe(true)
    expect(await focused()).toBe('Earlier versions')
    expect(faults).toEqual([])
  })

  test('it names who has contributed to a round, and who has not', async () => {
    const owner = await startNode()
    const [early] = await Promise.all(['early', 'late'].map((name) => joinNode(owner, 'learner', { name })))
    const base = await owner.model('policy').publish(randomModel(), { wait: true })
    await owner.model('policy').setPolicy({ deadline: 600_000 })
    await early.model('policy').contribute(nudge(randomModel(), 1), { base, samples: 1200 })
    const { page } = await open((await serve(owner)).url)
    expect(await page.innerText('.round')).toMatch(/1 of 2 learners.*Waiting for late …\w{8}\.$/s)
    expect(await page.innerText('.contributions tbody tr')).toMatch(/^open\s+early …\w{8}\s+1,200/)
  })

  test('a round among 30 members names each that is missing or refused, and says when it is overdue', async () => {
    const owner = await startNode({ name: 'hub' })
    // They only dial out, which spares one process the links among them.
    const learners = await Promise.all(
      Array.from({ length: 29 }, (_, at) =>
        joinNode(owner, at < 16 ? 'learner' : 'reader', { name: `lab-${at + 1}`, models: ['policy'], listen: [] }),
      ),
    )
    for (const name of ['a', 'b', 'c', 'd']) await owner.model(name).publish(randomModel(20))
    const base = await owner.model('policy').publish({ w: f32([1, 2]) }, { wait: true })
    await owner.model('policy').setPolicy({ quorum: 16, minimum: 2, deadline: 1 })
    const send = (at, values) => learners[at].model('policy').contribute({ w: f32(values) }, { base, timeout: 20_000 })
    await expect(send(0, [Number.NaN, 2])).rejects.toMatchObject({ code: 'non_finite' })
    const http = await serve(owner)
    const { page, faults } = await open(http.url, NARROW)
    expect(await page.innerText('.round')).toMatch(/0 of 16 learners.*refused lab-1 …\w+: non_finite: Tensor "w"/s)
    expect(await page.innerText('#node .pill.bad')).toBe('ready, 1 to look at')

    await send(1, [3, 2])
    await expect(send(2, [1])).rejects.toMatchObject({ code: 'shape_mismatch' })
    await page.waitForSelector('.round .pill:text-is("overdue")')
    const missing = (await page.innerText('.round p:has-text("Waiting for")')).match(/lab-\d+/g)
    expect(missing).toEqual([1, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16].map((at) => `lab-${at}`))
    expect(await page.innerText('#reasons')).toMatch(
      /"policy" is overdue.*1 of 16.*lab-1 .*NaN.*lab-3 .*shape_mismatch/s,
    )
    expect(await page.locator('#members tbody tr').count()).toBe(30)
    expect(await http.metrics()).toMatchObject({
      troubles: 3,
      'round_missing{model="policy"}': 15,
      'round_refused{model="policy"}': 2,
    })
    expect(await offScreen(page)).toEqual([])
    await shoot(page, 'round')
    expect(faults).toEqual([])
  })

  test('a canary whose engine fails does not call that version live', async () => {
    const { canary, engine } = await servingFleet()
    engine.fails(canary.model('policy').version, '\u001b[31mout of memory\u001b[0m')
    const { page } = await open((await serve(canary)).url)
    expect(await page.innerText('.model header')).toMatch(/not_serving\s+still serves version 1 · holds v12/)
    expect(await page.innerText('.channel')).toMatch(/canary is at v12.*Live on no machine. Not on canary-1/)
    expect(await page.innerText('#members tbody tr')).toContain('policy v1 · not_serving')
    expect(await page.textContent('tr:has(.pill:text-is("live here")) b')).toBe('v1')
    expect(await page.innerText('#reasons .what')).toMatch(/not_serving: out of memory$/)
    await shoot(page, 'canary')
  })

  test('a rollback names who has not followed it, for any model, and the focus stays as that appears', async () => {
    const owner = await startNode()
    const [held, stable] = [
      await joinNode(owner, 'reader', { name: 'eval' }),
      await joinNode(owner, 'reader', { name: 'serve', channel: 'stable', models: ['z'] }),
    ]
    const tensors = randomModel(20)
    for (let seq = 1; seq <= 6; seq++) await owner.model('a').publish(nudge(tensors, seq))
    for (const name of ['b', 'c', 'd', 'z', 'z'])
      await owner.model(name).publish(nudge(tensors, 7), { wait: name === 'z' })
    const model = owner.model('z')
    await model.promote('stable', { wait: true })
    await held.model('z').hold()
    const http = await serve(owner)
    const { page } = await open(http.url)
    await page.focus('summary')
    await page.keyboard.press('Enter')
    await model.rollback(1)
    await page.waitForSelector('#node .pill.warn:text-is("ready, 2 to look at")')
    expect(await page.innerText('.rollback')).toMatch(/v3 restored .* Not followed by eval …\w+, serve …\w+\.$/)
    expect(await page.innerText('#reasons li:has-text("eval")')).toMatch(
      /version 2 of "z", which was rolled back.*hold/s,
    )
    expect(await page.innerText('#reasons li:has-text("stable")')).toMatch(/^serve .*promote/s)
    expect(await http.metrics()).toMatchObject({ 'model_members_rolled_back{model="z"}': 2 })
    expect(await page.innerText('details[open] > :focus')).toBe('Earlier versions')
    expect(await page.locator('#members .pill.warn:has-text("z v2 · rolled back")').count()).toBe(2)
    await shoot(page, 'rollback')

    await page.focus('#model-list a:text-is("b"), #model-list a:has(:text-is("b"))')
    await owner.model('aa').publish(tensors)
    await Promise.all([held.model('z').resume(), model.promote('stable'), stable.model('z').waitFor(3)])
    await page.waitForSelector('#node .pill.good')
    expect(await page.innerText('.rollback')).not.toContain('Not followed')
    expect(await page.innerText(':focus')).toBe('b')
  })

  test('a fresh node says how to invite, and blank names and a revoked writer keep names', async () => {
    const owner = await startNode({ name: '\u3164' })
    const { page } = await open((await serve(owner)).url, NARROW)
    expect(await page.innerText('#members')).toContain('weightsync invite')
    expect(await page.innerText('h1')).toBe('␣')
    expect(await offScreen(page)).toEqual([])
    await shoot(page, 'fresh')
    const writer = await joinNode(owner, 'writer', { name: 'spare' })
    await writer.model('  ').publish(randomModel(), { wait: true })
    await owner.revoke(writer.peer)
    await page.waitForSelector('#models:has(.model):below(#members:has-text("invite"))')
    expect(await page.innerText('.model h2')).toBe('␣␣')
    expect(await page.innerText('.model tbody tr')).toContain('spare')
    expect(await offScreen(page)).toEqual([])
  })

  test('the built daemon serves a page that is live too', async () => {
    const daemon = await startDaemon({ flags: [...LOOPBACK, '--http', '0'] })
    const { page, faults } = await open(daemon.ready.http)
    await daemon.json('publish', 'policy', await saveModel(join(scratch(), 'model.safetensors'), smallModel()))
    expect(await page.innerText('.model h2')).toBe('policy')
    expect(faults).toEqual([])
  })
})
