// The bodies of records that say as little as they can.
const run = { run: 'test', seen: [], twin: false }

export const cardBody = (fields = {}) => ({
  ...{ type: 'card', counter: 1, credential: null, addresses: [], ephemeral: true, models: null },
  ...{ name: null, channel: null, ...run, ...fields },
})

export const reportBody = (fields = {}) => ({
  ...{ type: 'report', counter: 1, next: 5000, positions: [], lost: [], outdated: [] },
  ...{ ...run, ...fields },
})
