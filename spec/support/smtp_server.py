"""An SMTP server on loopback. It prints each mail as a line of JSON, as Python's email package reads it.

The one argument is a JSON object: tls ("starttls" or "smtps") with cert and key, password (a login is then required),
mechanisms (those to offer; only LOGIN and PLAIN work), ascii (no SMTPUTF8), silent (no greeting) and deaf_to_quit.
A recipient's local part says how it is treated: "550" or "550-5.7.1" is
refused with that code, and with the words that follow it, if any. "busy" gets 451 once, and "stall", "drop" and "spam" say what happens after the mail's body.
"""

import asyncio
import email
import email.policy
import json
import logging
import re
import ssl
import sys
import warnings

from aiosmtpd.smtp import SMTP, AuthResult

options = json.loads(sys.argv[1])


def describe(part):
    found = {"type": part.get_content_type(), "defects": [repr(defect) for defect in part.defects]}
    if part.is_multipart():
        return {**found, "parts": [describe(inner) for inner in part.iter_parts()]}
    if part.get_filename():
        found.update(name=part["Content-Type"].params.get("name"), charset=part.get_content_charset())
        found.update(filename=part.get_filename(), hex=part.get_payload(decode=True).hex(), cid=part["Content-ID"])
        return found
    return {**found, "text": part.get_content()}


def read(envelope):
    mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
    boxes = {
        name.lower(): [[box.display_name, box.addr_spec] for box in value.addresses]
        for name, value in mail.items()
        if hasattr(value, "addresses")
    }
    return {
        "sender": envelope.mail_from,
        "recipients": envelope.rcpt_tos,
        "headers": {name.lower(): str(value) for name, value in mail.items()},
        "mailboxes": boxes,
        "date": mail["Date"].datetime.timestamp(),
        "body": describe(mail),
        "longest_line": max(map(len, envelope.content.split(b"\r\n"))),
        "raw": envelope.content[:8000].decode(errors="replace"),
        "ascii": envelope.content.isascii(),
    }


class Handler:
    was_busy = False

    async def handle_EHLO(self, server, session, envelope, hostname, lines):
        session.host_name = hostname
        offer = options.get("mechanisms")
        return [f"250-AUTH {offer}" if offer and line.startswith("250-AUTH") else line for line in lines]

    async def handle_RCPT(self, server, session, envelope, address, _):
        local = address.split("@")[0]
        if re.match(r"[45]\d\d", local):
            return local.replace("-", " ") + " not this one"
        if local == "busy" and not Handler.was_busy:
            Handler.was_busy = True
            return "451 4.3.0 try again later"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        local = envelope.rcpt_tos[0].split("@")[0]
        if local == "spam":
            return "554 5.6.0 not this text"
        secure = server.transport.get_extra_info("ssl_object") is not None
        print(json.dumps({**read(envelope), "tls": secure, "login": bool(session.authenticated)}), flush=True)
        if local == "stall":
            await asyncio.Event().wait()
        elif local == "drop":
            server.transport.abort()
        return "250 queued as 17"

    async def handle_QUIT(self, server, session, envelope):
        if options.get("deaf_to_quit"):
            await asyncio.Event().wait()
        return "221 Bye"


def authenticate(server, session, envelope, mechanism, login):
    print("login attempt", file=sys.stderr, flush=True)
    return AuthResult(success=login.password.decode() == options.get("password"), handled=False)


async def main():
    logging.disable()
    warnings.simplefilter("ignore")
    tls, context = options.get("tls"), None
    if tls:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(options["cert"], options["key"])

    def session():
        if options.get("silent"):
            return asyncio.Protocol()
        return SMTP(
            Handler(),
            hostname="localhost",
            enable_SMTPUTF8=not options.get("ascii"),
            tls_context=context if tls == "starttls" else None,
            authenticator=authenticate,
            auth_required="password" in options,
            auth_require_tls=False,
        )

    loop = asyncio.get_running_loop()
    server = await loop.create_server(session, "127.0.0.1", 0, ssl=context if tls == "smtps" else None)
    print("listening", server.sockets[0].getsockname()[1], file=sys.stderr, flush=True)
    await server.serve_forever()


asyncio.run(main())
