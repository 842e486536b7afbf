// Sets up OpenSSL sessions. Files are read anew for each, so a renewed certificate is used at the next connection.
#include "runtime/tls.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/x509v3.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static const char *first_error(void) {
  unsigned long error = ERR_peek_error();
  const char *words =
      ERR_GET_LIB(error) == ERR_LIB_SYS ? strerror(ERR_GET_REASON(error)) : ERR_reason_error_string(error);
  return words ? words : "unknown error";
}

// Reading the system's certificates takes tens of milliseconds, so it is done once.
static bool trust_system(SSL_CTX *context) {
  static X509_STORE *store;
  if (!store) {
    store = X509_STORE_new();
    if (!store || !X509_STORE_set_default_paths(store)) {
      X509_STORE_free(store);
      store = NULL;
      return false;
    }
  }
  SSL_CTX_set1_cert_store(context, store);
  return true;
}

// Gives the file that could not be used, or NULL.
static const char *load_files(SSL_CTX *context, const struct mp_tls *options) {
  // Without a passphrase, OpenSSL would stop the loop to ask the terminal for one.
  static char no_passphrase[] = "";
  SSL_CTX_set_default_passwd_cb_userdata(context, no_passphrase);
  const char *key = options->key ? options->key : options->cert;
  if (options->ca ? !SSL_CTX_load_verify_locations(context, options->ca, NULL) : !trust_system(context)) {
    return options->ca ? options->ca : "the system's certificates";
  }
  if (options->cert && !SSL_CTX_use_certificate_chain_file(context, options->cert)) {
    return options->cert;
  }
  if (key && !(SSL_CTX_use_PrivateKey_file(context, key, SSL_FILETYPE_PEM) && SSL_CTX_check_private_key(context))) {
    return key;
  }
  return NULL;
}

// An address is checked against the certificate's addresses, and is never sent as a server name.
static bool expect_name(SSL *session, const char *name) {
  SSL_set_hostflags(session, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
  return name[0] && (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), name) ||
                     (SSL_set1_host(session, name) && SSL_set_tlsext_host_name(session, name)));
}

SSL *mp_tls_new(const struct mp_tls *options, char *reason, size_t size) {
  ERR_clear_error();
  SSL_CTX *context = SSL_CTX_new(TLS_client_method());
  const char *unusable = context ? load_files(context, options) : "OpenSSL";
  SSL *session = unusable ? NULL : SSL_new(context);
  SSL_CTX_free(context);
  if (!session || !expect_name(session, options->name) || !SSL_set_min_proto_version(session, TLS1_2_VERSION)) {
    snprintf(reason, size, "TLS cannot use %s: %s", unusable ? unusable : "the server's name", first_error());
    SSL_free(session);
    ERR_clear_error();
    return NULL;
  }
  SSL_set_verify(session, SSL_VERIFY_PEER, NULL);
  SSL_set_options(session, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_set_mode(session, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  SSL_set_connect_state(session);
  return session;
}

const char *mp_tls_failure(const SSL *session) {
  long verdict = SSL_get_verify_result(session);
  if (verdict != X509_V_OK) {
    return X509_verify_cert_error_string(verdict);
  }
  if (ERR_peek_error()) {
    return first_error();
  }
  return errno ? strerror(errno) : "the server closed the connection";
}
