// `host.mail`: one mail over one SMTP connection. The contract is types/mail.lua.
//
// libcurl blocks while the server answers a mail's body, even in multi mode, so each mail runs on a worker thread.
#include "bindings/host.h"
#include "bindings/http/curl.h"
#include "bindings/shared/object.h"
#include "runtime/loop.h"
#include "runtime/thread.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define SUBMISSION "moonpost.MailSubmission"
#define THREADS 16
#define MAX_SOCKETS 4 // libcurl races an IPv4 against an IPv6 connection.
#define MAX_NESTING 4

// How far the dialogue has come.
struct progress {
  const char *stage;
  int recipients;
  char reply[512]; // The server's last word on this stage; empty until it answers.
};

struct job {
  struct mp_job job;
  struct submission *owner; // NULL once closed. Only the loop's thread reads it.
  CURL *easy;
  curl_mime *mime;
  struct curl_slist *recipients, *headers;
  CURLcode code;
  char reason[CURL_ERROR_SIZE];
  // The rest is shared between the threads, under `lock`.
  struct progress progress;
  bool cancelled, needs_utf8, lacks_utf8;
  int sockets[MAX_SOCKETS], socket_count;
};

struct submission {
  struct mp_source source;
  struct job *job;
  bool running;
  struct progress progress; // Final once the job is gone.
};

static struct mp_pool pool = {.limit = THREADS};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Ends every wait on the server at once. The caller holds `lock`.
static void shut(struct job *job, int how) {
  for (int i = 0; i < job->socket_count; i++) {
    shutdown(job->sockets[i], how);
  }
}

static curl_socket_t open_socket(void *owner, curlsocktype purpose, struct curl_sockaddr *address) {
  (void)purpose;
  struct job *job = owner;
  int opened = CURL_SOCKET_BAD;
  pthread_mutex_lock(&lock);
  if (!job->cancelled && job->socket_count < MAX_SOCKETS) {
    opened = socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
    job->sockets[job->socket_count] = opened;
    job->socket_count += opened != CURL_SOCKET_BAD;
  }
  pthread_mutex_unlock(&lock);
  return opened;
}

static int close_socket(void *owner, curl_socket_t closing) {
  struct job *job = owner;
  pthread_mutex_lock(&lock);
  for (int i = 0; i < job->socket_count; i++) {
    if (job->sockets[i] == closing) {
      job->sockets[i] = job->sockets[--job->socket_count];
    }
  }
  pthread_mutex_unlock(&lock);
  return close(closing);
}

static int check_cancelled(void *owner, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d) {
  (void)a, (void)b, (void)c, (void)d;
  struct job *job = owner;
  pthread_mutex_lock(&lock);
  bool cancelled = job->cancelled;
  pthread_mutex_unlock(&lock);
  return cancelled;
}

static bool starts(const char *line, size_t size, const char *prefix) {
  return size >= strlen(prefix) && memcmp(line, prefix, strlen(prefix)) == 0;
}

// Only the names of commands are kept: their arguments may be a password.
static void note_command(struct progress *progress, const char *line, size_t size) {
  static const char *const stages[] = {"EHLO", "HELO", "STARTTLS", "AUTH", "MAIL ", "RCPT ", "DATA\r", "HELP\r"};
  static const char *const names[] = {"hello", "hello", "starttls", "login", "sender", "recipient", "data", "idle"};
  for (size_t i = 0; i < sizeof stages / sizeof *stages; i++) {
    if (starts(line, size, stages[i])) {
      progress->stage = names[i];
      progress->reply[0] = '\0';
    }
  }
  progress->recipients += starts(line, size, "RCPT ");
}

static void note_reply(struct progress *progress, const char *line, size_t size) {
  size_t used = strlen(progress->reply);
  if (starts(line, size, "354") && strcmp(progress->stage, "data") == 0) {
    progress->stage = "body";
  } else if (!starts(line, size, "3")) {
    snprintf(progress->reply + used, sizeof progress->reply - used, "%.*s", (int)size, line);
  }
}

// libcurl's result says neither which command failed nor what the server answered; its trace does.
static int follow(CURL *easy, curl_infotype kind, char *line, size_t size, void *owner) {
  (void)easy;
  struct job *job = owner;
  pthread_mutex_lock(&lock);
  if (kind == CURLINFO_HEADER_OUT && starts(line, size, "QUIT\r")) {
    job->cancelled = true;
    shut(job, SHUT_RD);
  } else if (kind == CURLINFO_HEADER_OUT && job->needs_utf8 && starts(line, size, "MAIL ") &&
             !memmem(line, size, " SMTPUTF8", strlen(" SMTPUTF8"))) {
    // The server has not offered it, and libcurl would go on with addresses that it cannot take.
    job->cancelled = job->lacks_utf8 = true;
    shut(job, SHUT_RDWR);
  } else if (kind == CURLINFO_HEADER_OUT && !job->cancelled) {
    note_command(&job->progress, line, size);
  } else if (kind == CURLINFO_HEADER_IN && !job->cancelled) {
    note_reply(&job->progress, line, size);
  }
  pthread_mutex_unlock(&lock);
  return 0;
}

static void run(struct mp_job *base) {
  struct job *job = MP_OWNER(base, struct job, job);
  job->code = curl_easy_perform(job->easy);
  // The clean-up sends QUIT, and its answer is not worth a wait.
  pthread_mutex_lock(&lock);
  job->cancelled = true;
  shut(job, SHUT_RD);
  pthread_mutex_unlock(&lock);
  curl_easy_setopt(job->easy, CURLOPT_ERRORBUFFER, NULL);
  curl_easy_cleanup(job->easy);
  job->easy = NULL;
}

static void free_job(struct job *job) {
  curl_easy_cleanup(job->easy);
  curl_mime_free(job->mime);
  curl_slist_free_all(job->recipients);
  curl_slist_free_all(job->headers);
  free(job);
}

static void done(struct mp_job *base) {
  struct job *job = MP_OWNER(base, struct job, job);
  if (job->owner) {
    job->owner->running = false;
    mp_ready(&job->owner->source);
  } else {
    free_job(job);
  }
}

static void need(lua_State *L, CURLcode code) {
  if (code != CURLE_OK) {
    luaL_error(L, "cannot build the mail: %s", curl_easy_strerror(code));
  }
}

// Adds the `parts` of the table on top of the stack. Each piece joins the tree at once, which then owns it.
// NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_NESTING.
static void add_parts(lua_State *L, CURL *easy, curl_mime *mime, int depth) {
  luaL_argcheck(L, depth < MAX_NESTING && lua_getfield(L, -1, "parts") == LUA_TTABLE, 2, "has bad parts");
  luaL_checkstack(L, 4, NULL);
  for (lua_Integer i = 1; lua_rawgeti(L, -1, i) == LUA_TTABLE; i++) {
    curl_mimepart *part = curl_mime_addpart(mime);
    need(L, curl_mime_type(part, mp_text_field(L, -1, "type")));
    need(L, curl_mime_encoder(part, mp_text_field(L, -1, "encoding")));
    const char *headers = mp_text_field(L, -1, "headers");
    struct curl_slist *lines = headers ? curl_slist_append(NULL, headers) : NULL;
    need(L, headers && !lines ? CURLE_OUT_OF_MEMORY : curl_mime_headers(part, lines, 1));
    if (lua_getfield(L, -1, "content") == LUA_TSTRING) {
      need(L, curl_mime_data(part, lua_tostring(L, -1), lua_rawlen(L, -1)));
      lua_pop(L, 2);
    } else {
      lua_pop(L, 1);
      curl_mime *inner = curl_mime_init(easy);
      need(L, inner ? curl_mime_subparts(part, inner) : CURLE_OUT_OF_MEMORY);
      add_parts(L, easy, inner, depth + 1);
      lua_pop(L, 1);
    }
  }
  lua_pop(L, 2);
}

static void configure(lua_State *L, struct job *job) {
  static const char *const policies[] = {"off", "optional", "required", NULL};
  static const long levels[] = {CURLUSESSL_NONE, CURLUSESSL_TRY, CURLUSESSL_ALL};
  mp_curl_open(L, 2, "smtp,smtps", &job->easy);
  mp_curl_lines(L, 2, "recipients", &job->recipients);
  mp_curl_lines(L, 2, "headers", &job->headers);
  CURL *easy = job->easy;
  job->mime = curl_mime_init(easy);
  lua_pushvalue(L, 2);
  add_parts(L, easy, job->mime, 0);
  lua_getfield(L, 2, "starttls");
  need(L, curl_easy_setopt(easy, CURLOPT_USE_SSL, levels[luaL_checkoption(L, -1, NULL, policies)]));
  lua_getfield(L, 2, "utf8");
  job->needs_utf8 = lua_toboolean(L, -1);
  lua_pop(L, 3);
  need(L, curl_easy_setopt(easy, CURLOPT_LOGIN_OPTIONS, mp_text_field(L, 2, "mechanisms")));
  need(L, curl_easy_setopt(easy, CURLOPT_USERNAME, mp_text_field(L, 2, "user")));
  need(L, curl_easy_setopt(easy, CURLOPT_PASSWORD, mp_text_field(L, 2, "password")));
  need(L, curl_easy_setopt(easy, CURLOPT_MAIL_FROM, mp_text_field(L, 2, "sender")));
  need(L, curl_easy_setopt(easy, CURLOPT_MIMEPOST, job->mime));
  curl_easy_setopt(easy, CURLOPT_MAIL_RCPT, job->recipients);
  curl_easy_setopt(easy, CURLOPT_HTTPHEADER, job->headers);
  curl_easy_setopt(easy, CURLOPT_PROXY, "");
  curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, job->reason);
  curl_easy_setopt(easy, CURLOPT_OPENSOCKETFUNCTION, open_socket);
  curl_easy_setopt(easy, CURLOPT_OPENSOCKETDATA, job);
  curl_easy_setopt(easy, CURLOPT_CLOSESOCKETFUNCTION, close_socket);
  curl_easy_setopt(easy, CURLOPT_CLOSESOCKETDATA, job);
  curl_easy_setopt(easy, CURLOPT_XFERINFOFUNCTION, check_cancelled);
  curl_easy_setopt(easy, CURLOPT_XFERINFODATA, job);
  curl_easy_setopt(easy, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(easy, CURLOPT_DEBUGFUNCTION, follow);
  curl_easy_setopt(easy, CURLOPT_DEBUGDATA, job);
  curl_easy_setopt(easy, CURLOPT_VERBOSE, 1L);
}

static int mail_start(lua_State *L) {
  lua_Integer id = luaL_checkinteger(L, 1);
  luaL_checktype(L, 2, LUA_TTABLE);
  struct submission *self = mp_object(L, SUBMISSION, sizeof *self, 0);
  self->source.id = id;
  self->job = malloc(sizeof *self->job);
  if (!self->job) {
    mp_no_memory(L);
  }
  *self->job = (struct job){.job = {.run = run, .done = done}, .owner = self, .progress.stage = "connect"};
  configure(L, self->job);
  self->running = mp_job_start(&pool, &self->job->job);
  return self->running ? 1 : mp_fail(L, "no thread could be started");
}

static const char *cause_of(const struct job *job) {
  if (job->lacks_utf8) {
    return "utf8";
  }
  if (job->code == CURLE_LOGIN_DENIED && strcmp(job->progress.stage, "hello") == 0) {
    return "mechanism";
  }
  return job->code == CURLE_USE_SSL_FAILED ? "starttls" : mp_curl_cause(job->code);
}

static int submission_result(lua_State *L) {
  struct submission *self = mp_self(L, SUBMISSION);
  struct job *job = self->job;
  luaL_argcheck(L, job && !self->running, 1, "has no result");
  if (job->code == CURLE_OK) {
    lua_pushboolean(L, true);
    return 1;
  }
  mp_fail(L, "%s", job->reason[0] ? job->reason : curl_easy_strerror(job->code));
  lua_pushstring(L, cause_of(job));
  return 3;
}

static int submission_progress(lua_State *L) {
  struct submission *self = mp_self(L, SUBMISSION);
  luaL_argcheck(L, !self->job, 1, "must be closed first");
  lua_pushstring(L, self->progress.stage);
  lua_pushstring(L, self->progress.reply);
  lua_pushinteger(L, self->progress.recipients);
  return 3;
}

// Nothing is sent after the sockets are shut, so the progress that is copied here is as far as the mail ever gets.
static int submission_close(lua_State *L) {
  struct submission *self = mp_self(L, SUBMISSION);
  struct job *job = self->job;
  if (job) {
    pthread_mutex_lock(&lock);
    job->cancelled = true;
    shut(job, SHUT_RDWR);
    self->progress = job->progress;
    pthread_mutex_unlock(&lock);
    job->owner = NULL;
    self->job = NULL;
    if (!self->running || mp_job_cancel(&pool, &job->job)) {
      free_job(job);
    }
  }
  mp_forget(&self->source);
  return 0;
}

int mp_open_mail(lua_State *L) {
  static const luaL_Reg methods[] = {
      {"result", submission_result}, {"progress", submission_progress}, {"close", submission_close}, {NULL, NULL}};
  static const luaL_Reg functions[] = {{"start", mail_start}, {NULL, NULL}};
  mp_class(L, SUBMISSION, methods);
  luaL_newlib(L, functions);
  return 1;
}
