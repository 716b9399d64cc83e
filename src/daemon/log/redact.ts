const TICKET = /wst\d[\w-]{40,}/g

export function holdsTicket(text: string): boolean {
  return text.search(TICKET) >= 0
}

/** The last guard before text reaches a log or an error message. */
export function redactTickets(text: string): string {
  return text.replace(TICKET, '[ticket]')
}
