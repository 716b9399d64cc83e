const TICKET = /wst\d[\w-]{40,}/g
const PASSWORD = /(?<=:\/\/[^\s:/"]{0,256}:)[^\s"]{1,1024}(?=@)/g

export function holdsTicket(text: string): boolean {
  return text.search(TICKET) >= 0
}

/** The last guard before text reaches a log or an error message. */
export function redact(text: string): string {
  return text.replace(TICKET, '[ticket]').replace(PASSWORD, '[password]')
}
