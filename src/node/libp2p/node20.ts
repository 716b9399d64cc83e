// libp2p needs this one function of Node 22. Without it, dials fail with a bare reset.
if (typeof Promise.withResolvers !== 'function') {
  Object.defineProperty(Promise, 'withResolvers', {
    configurable: true,
    writable: true,
    value<T>(this: PromiseConstructor): PromiseWithResolvers<T> {
      const resolvers = {} as PromiseWithResolvers<T>
      resolvers.promise = new this<T>((resolve, reject) => Object.assign(resolvers, { resolve, reject }))
      return resolvers
    },
  })
}
