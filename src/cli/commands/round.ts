import { stateProblem } from '../../daemon/explain-readiness.js'
import type { PeerNames } from '../../daemon/log/peer-names.js'
import { formatDuration } from '../../daemon/setup/units.js'
import { hasLasted } from '../../daemon/troubles.js'
import type { Round, RoundPolicy } from '../../node/api.js'
import { nameVersion, shortId } from '../../node/sinks/sink.js'
import { call, modelPath } from '../client.js'
import type { Context } from '../context.js'
import { count, relativeTime, table } from '../format.js'
import { memberNames, remarksOn } from './history.js'

type RoundOptions = Partial<Omit<RoundPolicy, 'quorum' | 'maxNorm' | 'topK'>> & {
  topK?: number | 'none'
  quorum?: number | 'all'
  maxNorm?: number | 'none'
}

function policyRows(policy: RoundPolicy): string[][] {
  const { strategy, trim, quorum, deadline, maxStaleness, maxNorm, exclude, writers, takeover } = policy
  const { minimum, grace, staleWeight, topK, topKDecay, outerLr, outerMomentum, outerWarmup, buffers } = policy
  const outer = `rate ${outerLr}, momentum ${outerMomentum}, after ${count(outerWarmup, 'plain round')}`
  return [
    ['Strategy', strategy === 'trimmed-mean' ? `${strategy}, cutting ${trim} from each end` : strategy],
    ['Quorum', quorum === null ? 'every learner that is online' : count(quorum, 'learner')],
    ['Deadline', `${formatDuration(deadline)} after the first contribution`],
    ['Minimum', count(minimum, 'learner')],
    ['Grace', grace > 0 ? `${formatDuration(grace)} after the quorum` : 'none'],
    [
      'Max staleness',
      `${count(maxStaleness, 'version')}${staleWeight < 1 ? `, each weighing it by ${staleWeight}` : ''}`,
    ],
    ['Uploads', topK === null ? 'exact' : `lossy: the largest ${topK} of the changes; the rest decay by ${topKDecay}`],
    ['Outer optimiser', outerLr === 1 && outerMomentum === 0 ? 'none' : outer],
    ['Buffers', buffers.join(', ') || 'none'],
    ['Max norm', String(maxNorm ?? 'none')],
    ['Exclude', exclude.join(', ') || 'none'],
    [
      'Writers',
      `${writers.join(', ') || 'in order of peer id'}; the next takes over after ${formatDuration(takeover)}`,
    ],
  ]
}

function roundLines(
  { policy, writer, base, quorum, contributions, missing, refused, closesAt }: Round,
  names: PeerNames,
): string[] {
  const progress = `${contributions.length} of ${count(quorum, 'contribution')}`
  const isOverdue = closesAt !== null && hasLasted(closesAt, Date.now())
  const learners = [
    ...contributions.map((each) => [each.learner, count(each.samples), shortId(each.id), remarksOn(each)]),
    ...refused.map(({ learner, ...cause }) => [learner, '-', 'refused', stateProblem(cause)]),
    ...missing.flatMap((peer) => (refused.some(({ learner }) => learner === peer) ? [] : [[peer, '-', 'missing', '']])),
  ].map((row) => [names.get(row[0]) ?? '-', ...row])
  return [
    ...table([
      [
        'Round',
        closesAt
          ? `${progress}; ${isOverdue ? 'overdue: ' : ''}deadline ${relativeTime(closesAt)}`
          : 'no contributions yet',
      ],
      ['Base', base ? nameVersion(base) : 'none: publish a first version'],
      ['Merged by', writer ? [names.get(writer), writer].filter(Boolean).join(' ') : 'nobody: no writer is online'],
      ...policyRows(policy),
    ]),
    ...(learners.length > 0
      ? ['', ...table([['NAME', 'LEARNER', 'SAMPLES', 'CONTRIBUTION', ''], ...learners], [2])]
      : []),
  ]
}

export async function round(context: Context, model: string, options: RoundOptions): Promise<void> {
  const { deadline, strategy, trim, maxStaleness, exclude, writers, takeover } = options
  const quorum = options.quorum === 'all' ? null : options.quorum
  const maxNorm = options.maxNorm === 'none' ? null : options.maxNorm
  const { minimum, grace, staleWeight, topKDecay, outerLr, outerMomentum, outerWarmup, buffers } = options
  const topK = options.topK === 'none' ? null : options.topK
  const json = {
    ...{ quorum, deadline, strategy, trim, maxStaleness, maxNorm, exclude, writers, takeover },
    ...{ minimum, grace, staleWeight, topK, topKDecay, outerLr, outerMomentum, outerWarmup, buffers },
  }
  if (Object.values(json).some((value) => value !== undefined)) {
    const policy = await call<RoundPolicy>(context, `PATCH ${modelPath(model, 'policy')}`, { json })
    context.out.result({ policy }, table(policyRows(policy)))
  } else {
    const open = await call<Round>(context, `GET ${modelPath(model, 'round')}`)
    context.out.result(open, roundLines(open, await memberNames(context)))
  }
}
