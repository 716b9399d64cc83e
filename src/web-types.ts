// libp2p's types name four interfaces of the web platform that Node's types lack. These merge with the DOM's, where a
// program has those, so ours compile either way without `skipLibCheck`.
/// <reference types="node" preserve="true" />

declare global {
  interface EventInit {
    bubbles?: boolean
    cancelable?: boolean
    composed?: boolean
  }

  // biome-ignore lint/suspicious/noExplicitAny: It must be the DOM's own default.
  interface CustomEventInit<T = any> extends EventInit {
    detail?: T
  }

  interface AddEventListenerOptions extends EventListenerOptions {
    once?: boolean
    passive?: boolean
    signal?: AbortSignal
  }

  interface JsonWebKey {
    kty?: string
  }
}

export {}
