---@meta moonpost.types.mail
-- `moonpost.mail`, and the contract of the binding under it.

---One address: "ann@example.org", "Ann <ann@example.org>", or a table.
---@alias moonpost.Mailbox string|{ name?: string, address: string }

---@class moonpost.Attachment
---@field filename string
---@field content string
---@field type? string A media type; guessed from the file name by default.
---@field cid? string Makes it an inline part, which the HTML names as "cid:...".

---@class moonpost.Mail
---@field from? moonpost.Mailbox MOONPOST_MAIL_FROM by default.
---@field to? moonpost.Mailbox|moonpost.Mailbox[]
---@field cc? moonpost.Mailbox|moonpost.Mailbox[]
---@field bcc? moonpost.Mailbox|moonpost.Mailbox[]
---@field reply_to? moonpost.Mailbox|moonpost.Mailbox[]
---@field subject? string
---@field text? string
---@field html? string
---@field attachments? moonpost.Attachment[]
---@field headers? table<string, string> Further headers, such as "List-Unsubscribe".
---@field timeout? string For the whole call; "20s" by default.

---@class moonpost.MailResult
---@field message_id string With its angle brackets.
---@field recipients string[]
---@field reply string The server's words when it took the mail.

---A part has either `content` or `parts`.
---@class moonpost.MimePart
---@field type? string
---@field headers? string Lines, joined with CRLF.
---@field encoding? "base64"|"quoted-printable"|"7bit"
---@field content? string
---@field parts? moonpost.MimePart[]

---@class moonpost.SmtpServer
---@field url string Without credentials. Its path is the name to greet with.
---@field starttls "required"|"optional"|"off"
---@field auth? string The one way to log in, if the URL chooses it.
---@field user? string
---@field password? string
---@field ca? string
---@field cert? string
---@field key? string

---@class moonpost.MailWire: moonpost.SmtpServer
---@field mechanisms? string The ways to log in, as libcurl takes them.
---@field utf8? string An address that is not ASCII, so that the server must have SMTPUTF8.
---@field sender string
---@field recipients string[]
---@field headers string[] Encoded and folded.
---@field parts moonpost.MimePart[]
---@field mail moonpost.Mail As the caller gave it, with `from` filled in. Only the test kit reads it.
---@field message_id string

---Without recipients no mail is begun, and the last stage is "idle".
---@alias moonpost.MailStage "connect"|"hello"|"starttls"|"login"|"sender"|"recipient"|"data"|"body"|"idle"

---The id is ready once. `result` then gives true; or nil, a reason, and the cause "starttls", "certificate",
---"mechanism" or "utf8" if it was one of those.
---`close` cancels the submission. After it, `progress` gives the last stage that was begun, the
---server's answer to it ("" for none), and how many recipients were named.
---@class moonpost.MailSubmission: moonpost.Closable
---@field result fun(self: moonpost.MailSubmission): boolean?, string?, string?
---@field progress fun(self: moonpost.MailSubmission): moonpost.MailStage, string, integer

---@class moonpost.MailBinding
---@field url? string The server when no setting names one. Only the test kit has it.
---@field start fun(id: integer, mail: moonpost.MailWire): moonpost.MailSubmission?, string?

---@class (partial) moonpost.Host
---@field mail moonpost.MailBinding
