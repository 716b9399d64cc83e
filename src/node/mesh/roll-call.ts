// A question goes from neighbour to neighbour. Each member answers to the one that first brought it, and passes on the
// answers of those that it was first to ask. It is whole once all those are, so the asker knows when it has heard all.
import { deflateRawSync, inflateRawSync } from 'node:zlib'
import { LRUCache } from 'lru-cache'
import { WeightSyncError } from '../../errors.js'
import { parseStrictJson } from '../../framing/strict-json.js'
import { type AnswerRecord, answerSchema } from '../../history/records/member-records.js'
import { checkForm, checkSignature } from '../../history/records/record.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import { withSignals } from '../runtime/waiting.js'
import type { MeshNeeds } from './mesh.js'
import type { Answer, Request } from './messages.js'
import type { Presence } from './presence.js'
import type { Requests } from './requests.js'

const STANDS_MS = 30_000
const ASK_AGAIN_MS = 20_000
const RETRY_MS = 100
/** A first answer waits this long for others to travel with. */
const GATHER_MS = 200
const SURVEY = { patienceMs: 2000, freshMsPerMember: 10 }
const BATCH = { bytes: 16 * 2 ** 20, answers: 8192 }
const KEPT = { max: 4096 }

type RollCallNeeds = MeshNeeds & { requests: Requests; presence: Presence }
type State = Request<'answers'>['state']

/** What one caller has heard since it began to ask. The answers' positions go to the noticeboard. */
export interface Roll {
  readonly model: string | null
  readonly answered: Set<string>
  /** Whether every member that any path leads to has answered the newest question. */
  isWhole(): boolean
  close(): void
}

interface Question {
  readonly ask: Request<'ask'>
  readonly until: number
  /** The neighbour that brought it, or this node's own roll. */
  readonly from: string | Roll
  /** The neighbours that answer through this node, or may. */
  readonly below: Map<string, State>
  readonly unsent: { lines: Buffer; release(): void }[]
  readonly telling: BackgroundJob
  isOwed: boolean
  told?: State
}

/** Asks all members where they stand, and answers when another asks. */
export class RollCall {
  readonly #needs: RollCallNeeds
  readonly #questions = new LRUCache<string, Question>(KEPT)
  /** Each asker's newest about each model, which is answered again at each change. */
  readonly #standing = new LRUCache<string, Question>(KEPT)
  /** The open ones, each with what asks again. */
  readonly #rolls = new Map<Roll, BackgroundJob>()
  #survey = { at: -Infinity, done: Promise.resolve() }

  constructor(needs: RollCallNeeds) {
    this.#needs = needs
    needs.links.on('unlinked', ({ peer }) => {
      const open = this.#live(this.#questions).filter(({ below }) => below.get(peer) === 'open')
      for (const question of [...open, ...this.#live(this.#standing)])
        if (question.below.has(peer)) this.#mark(question, peer, 'broken')
    })
    needs.links.on('greeted', ({ peer }) => {
      for (const question of this.#live(this.#standing))
        if (question.below.has(peer)) this.#mark(question, peer, 'broken')
        else this.#pass(question, peer)
    })
  }

  /** It asks after `ms`, and again whenever answers may have been lost, until it is closed. */
  open(model: string | null, ms = 0): Roll {
    const { env, tasks, peer: asker } = this.#needs
    let newest: Question | undefined
    const asking = tasks.job(() => {
      asking.within(ASK_AGAIN_MS)
      newest = this.#take({ id: env.randomBytes(9).toString('base64url'), asker, model }, roll)
    })
    const isWhole = (): boolean => newest !== undefined && stateOf(newest) === 'whole'
    const roll: Roll = { model, answered: new Set(), isWhole, close: () => this.#rolls.delete(roll) && asking.end() }
    this.#rolls.set(roll, asking)
    if (ms > 0) asking.within(ms)
    else asking.now()
    return roll
  }

  /**
   * Renews what is known of the members that are no neighbours, and notes who does not answer soon. With `mayShare`, as
   * for a status, a recent survey will do, and neighbours alone are reason enough to ask: one may have fallen silent.
   */
  async survey({ mayShare = false } = {}): Promise<void> {
    const { clock, tasks, changes, noticeboard } = this.#needs
    const [asked, at] = [noticeboard.online(), clock.now()]
    const isOld = asked.length > 0 && at - this.#survey.at > SURVEY.freshMsPerMember * asked.length
    if (mayShare ? isOld : noticeboard.far().length > 0) {
      const { isWhole, answered, close } = this.open(null)
      const whole = (signal: AbortSignal): Promise<true> => changes.until(() => isWhole() || undefined, signal)
      const end = (): void => {
        close()
        for (const member of asked)
          if (!answered.has(member.peer)) member.askedAt = noticeboard.silentSince(member) ?? at
      }
      const done = withSignals([tasks.signal], whole, { clock, ms: SURVEY.patienceMs, error: Error }).then(end, end)
      this.#survey = { at, done }
    }
    await this.#survey.done
  }

  /** This node's position has changed. An asker that is a neighbour hears of that anyway. */
  moved(model: string): void {
    for (const question of this.#live(this.#standing)) {
      const { ask, from, telling } = question
      if (ask.model !== model || typeof from !== 'string' || from === ask.asker) continue
      question.isOwed = true
      telling.now()
    }
  }

  answerAsk(ask: Request<'ask'>, from: string): Answer<'ask'> {
    return { isBelow: (this.#questions.get(ask.id) ?? this.#take(ask, from)).from === from }
  }

  async takeAnswers({ id, state }: Request<'answers'>, tail: Uint8Array, peer: string): Promise<void> {
    const { inTransit, problems } = this.#needs
    const question = this.#questions.get(id)
    if (!question?.below.has(peer)) return
    const { from } = question
    const lines = inflated(tail)
    if (typeof from === 'string') question.unsent.push({ lines, release: inTransit.take(lines.length, 'Answers') })
    else
      for (const line of lines.toString().split('\n', BATCH.answers))
        if (line) await this.#hear(line, question, from).catch((error) => problems.report(error, { peer }))
    this.#mark(question, peer, state)
  }

  #live(questions: LRUCache<string, Question>): Question[] {
    const now = this.#needs.clock.now()
    for (const [key, { until }] of [...questions]) if (until < now) questions.delete(key)
    return [...questions.values()]
  }

  #take(ask: Request<'ask'>, from: Question['from']): Question {
    const { clock, tasks, links } = this.#needs
    const telling = tasks.job(() =>
      typeof from === 'string' ? this.#tell(question, from) : this.#tally(question, from),
    )
    const until = clock.now() + STANDS_MS
    const question: Question = { ask, until, from, below: new Map(), unsent: [], telling, isOwed: true }
    this.#questions.set(ask.id, question)
    if (ask.model !== null) this.#standing.set(`${ask.asker}/${ask.model}`, question)
    for (const { peer } of links.all()) this.#pass(question, peer)
    this.#hurry(question)
    return question
  }

  #pass(question: Question, peer: string): void {
    const { tasks, requests } = this.#needs
    if (peer === question.from) return
    question.below.set(peer, 'open')
    const heard = ({ isBelow }: Answer<'ask'>): unknown =>
      isBelow || (question.below.delete(peer) && this.#hurry(question))
    tasks.spawn(requests.ask(peer, 'ask', question.ask).then(heard, () => this.#mark(question, peer, 'broken')))
  }

  #mark(question: Question, peer: string, state: State): void {
    if (question.below.get(peer) !== 'broken') question.below.set(peer, state)
    this.#hurry(question)
  }

  #hurry(question: Question): void {
    if (stateOf(question) === 'open' && typeof question.from === 'string') question.telling.within(GATHER_MS)
    else question.telling.now()
  }

  async #tell(question: Question, to: string): Promise<void> {
    const { clock, links, requests, signer, presence, positions } = this.#needs
    const { id, model } = question.ask
    const [state, sent] = [stateOf(question), question.unsent.splice(0)]
    const lines = sent.map(({ lines }) => String(lines))
    if (question.isOwed) {
      question.isOwed = false
      const body = {
        card: (await presence.card()).counter,
        counter: presence.nextCounter(),
        positions: positions(model),
      }
      lines.push(JSON.stringify(await signer.sign<AnswerRecord>({ type: 'answer', question: id, ...body })))
    }
    if (lines.length === 0 && state === question.told) return
    const telling = links.has(to) && requests.ask(to, 'answers', { id, state }, [deflateRawSync(lines.join('\n'))])
    const isTold = telling && (await telling.catch(() => false))
    for (const { release } of sent) release()
    if (isTold) question.told = state
    else question.below.set(to, 'broken')
    if (!isTold && clock.now() < question.until) question.telling.within(RETRY_MS)
  }

  async #hear(line: string, asked: Question, roll: Roll): Promise<void> {
    const { authority, noticeboard } = this.#needs
    const answer = checkForm(answerSchema, parseStrictJson(Buffer.from(line), 'An answer'), 'An answer')
    await checkSignature(answer, authority.mesh)
    const member = noticeboard.members.get(answer.author)
    // Its card is on its way, and says what it follows.
    if (!member || member.card.counter < answer.card) return this.#mark(asked, answer.author, 'broken')
    if (answer.question !== asked.ask.id) return
    noticeboard.placeAll(member, answer, roll.model)
    member.askedAt = undefined
    roll.answered.add(member.peer)
  }

  /** A later question about a model stands in for an earlier one, so all who may rely on a broken one ask again. */
  #tally(question: Question, { model }: Roll): void {
    const { changes, noticeboard } = this.#needs
    const state = stateOf(question)
    for (const [roll, asking] of state === 'broken' && question.told !== state ? this.#rolls : [])
      if (roll.model === model) asking.within(RETRY_MS + noticeboard.far().length)
    question.told = state
    changes.notify()
  }
}

function stateOf({ below }: Question): State {
  const states = new Set(below.values())
  return states.has('broken') ? 'broken' : states.has('open') ? 'open' : 'whole'
}

function inflated(bytes: Uint8Array): Buffer {
  try {
    return inflateRawSync(bytes, { maxOutputLength: BATCH.bytes })
  } catch (cause) {
    throw new WeightSyncError('malformed', 'A batch of answers does not inflate, or is too large.', { cause })
  }
}
