import { nameVersion, shortId } from '../../daemon/node-log.js'
import { formatDuration } from '../../daemon/units.js'
import type { Round, RoundPolicy } from '../../node/api.js'
import { call, modelPath } from '../client.js'
import type { Context } from '../context.js'
import { count, relativeTime, table } from '../format.js'

type RoundOptions = Partial<Omit<RoundPolicy, 'quorum' | 'maxNorm'>> & {
  quorum?: number | 'all'
  maxNorm?: number | 'none'
}

function policyRows(policy: RoundPolicy): string[][] {
  const { strategy, trim, quorum, deadline, maxStaleness, maxNorm, exclude, writers, takeover } = policy
  return [
    ['Strategy', strategy === 'trimmed-mean' ? `${strategy}, cutting ${trim} from each end` : strategy],
    ['Quorum', quorum === null ? 'every learner that is online' : count(quorum, 'learner')],
    ['Deadline', `${formatDuration(deadline)} after the first contribution`],
    ['Max staleness', count(maxStaleness, 'version')],
    ['Max norm', String(maxNorm ?? 'none')],
    ['Exclude', exclude.join(', ') || 'none'],
    [
      'Writers',
      `${writers.join(', ') || 'in order of peer id'}; the next takes over after ${formatDuration(takeover)}`,
    ],
  ]
}

function roundLines({ policy, writer, base, quorum, contributions, missing, closesAt }: Round): string[] {
  const progress = `${contributions.length} of ${count(quorum, 'contribution')}`
  const learners = [
    ...contributions.map(({ learner, samples, id }) => [learner, count(samples), shortId(id)]),
    ...missing.map((learner) => [learner, '-', 'missing']),
  ]
  return [
    ...table([
      ['Round', closesAt ? `${progress}; deadline ${relativeTime(closesAt)}` : 'no contributions yet'],
      ['Base', base ? nameVersion(base) : 'none: publish a first version'],
      ['Merged by', writer ?? 'nobody: no writer is online'],
      ...policyRows(policy),
    ]),
    ...(learners.length > 0 ? ['', ...table([['LEARNER', 'SAMPLES', 'CONTRIBUTION'], ...learners], [1])] : []),
  ]
}

export async function round(context: Context, model: string, options: RoundOptions): Promise<void> {
  const { deadline, strategy, trim, maxStaleness, exclude, writers, takeover } = options
  const quorum = options.quorum === 'all' ? null : options.quorum
  const maxNorm = options.maxNorm === 'none' ? null : options.maxNorm
  const json = { quorum, deadline, strategy, trim, maxStaleness, maxNorm, exclude, writers, takeover }
  if (Object.values(json).some((value) => value !== undefined)) {
    const policy = await call<RoundPolicy>(context, `PATCH ${modelPath(model, 'policy')}`, { json })
    context.out.result({ policy }, table(policyRows(policy)))
  } else {
    const open = await call<Round>(context, `GET ${modelPath(model, 'round')}`)
    context.out.result(open, roundLines(open))
  }
}
