// Runs the chosen rows: for each size, interface and link, in one scene.
import { now } from '../speed/agent.js'
import { type Link, placeOf } from '../speed/network.js'
import { figure, type Key, median, type Sample, spread } from '../speed/results.js'
import { withFolders } from '../speed/setup.js'
import { Stage } from '../speed/stage.js'
import { Limits, type Term } from './limits.js'
import { INTERFACES, type Interface } from './member.js'
import { Model } from './model.js'
import { ROWS, SIZES, type Size } from './rows.js'
import { Scene } from './scene.js'

export interface Choice {
  actions?: string[]
  interfaces: string[]
  sizes: string[]
  links: string[]
  /** MiB. */
  large: number
  samples?: number
  all?: true
}

export interface Case {
  action: string
  size: Size
  through: Interface
  link: Link
}

/** What it costs to make any call at all. */
const CALLS: Record<Interface, Term[]> = { cli: ['start'], python: ['call'], api: ['call'], library: [] }

export const keyOf = ({ action, size, through, link }: Case): Key => `actions/${action}/${size} ${through} ${link}`

/** Every case there is, in the order of the rows. */
export const CASES: Case[] = Object.entries(ROWS).flatMap(([action, { through, sizes = SIZES, link = 'loopback' }]) =>
  sizes.flatMap((size) => through.map((each) => ({ action, size, through: each, link }))),
)

export function chooseCases({ actions, interfaces, sizes, links, all }: Choice): Case[] {
  return CASES.filter(({ action, size, through, link }) => {
    const { through: offered, repeats = [] } = ROWS[action]
    const usual = offered.filter((each) => !repeats.includes(each))
    const isUsual = { tiny: offered, tenth: usual.slice(0, 1), large: usual }[size].includes(through)
    const isWanted = actions?.includes(action) ?? (all || isUsual)
    return isWanted && interfaces.includes(through) && sizes.includes(size) && links.includes(link)
  })
}

async function sampleRow(action: string, scene: Scene, limits: Limits, count?: number): Promise<Sample[]> {
  const { run, limit: terms, isUncalled } = ROWS[action]
  const samples: Sample[] = []
  const began = now()
  do samples.push(await run(scene))
  while (count ? samples.length < count : samples.length < 3 && now() - began < 500)
  const call = isUncalled || terms?.includes('start') ? [] : CALLS[scene.through]
  const limit = terms && (await limits.of([...call, ...terms], scene.stage))
  return samples.map((each) => ({
    modelBytes: scene.model.bytes.length,
    limitMs: limit?.ms,
    limit: limit?.what,
    ...each,
  }))
}

export async function measureActions(
  cases: Case[],
  { large, samples, build, python }: Choice & { build: string; python(): string },
  save: (key: Key, samples: Sample[]) => void,
): Promise<void> {
  // Node would read these certificates at each start, which doubles that limit.
  delete process.env.NODE_EXTRA_CA_CERTS
  for (const size of SIZES.filter((each) => cases.some((one) => one.size === each))) {
    const model = new Model(2 ** 20 * { tiny: 1, tenth: large / 10, large }[size])
    const limits = new Limits(model)
    for (const link of ['loopback', '1gbit'] as const)
      for (const through of INTERFACES) {
        const left = cases.filter((each) => each.size === size && each.through === through && each.link === link)
        const interpreter = left.length > 0 && (through === 'python' || link !== 'loopback') ? python() : ''
        // After a failure the other rows go on, in a new scene.
        while (left.length > 0)
          await withFolders(async (newFolder) => {
            const stage = new Stage(interpreter, await placeOf(link, interpreter), link, newFolder)
            const scene = new Scene(stage, build, model, through)
            try {
              for (; left.length > 0; left.shift()) {
                const began = now()
                const found = await sampleRow(left[0].action, scene, limits, samples)
                save(keyOf(left[0]), found)
                const limit = figure(median(found.flatMap(({ limitMs }) => limitMs ?? [])))
                const times = `${spread(found.map(({ ms }) => ms))} ms, limit ${limit} ms`
                console.error(`${keyOf(left[0])}: ${times}. That took ${figure((now() - began) / 1000)} s.`)
              }
            } finally {
              // A daemon that Python started would outlive its folder.
              if (through === 'python') await scene.clear().catch(() => {})
              await stage.close()
            }
          }).catch((error: Error) => {
            console.error(`${left.splice(0, 1).map(keyOf)} failed: ${error.message}`)
            process.exitCode = 1
          })
      }
    model.remove()
  }
}
