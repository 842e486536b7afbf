// RapidJSON's reader behind a C function. It is all headers, so the program needs no C++ library when it runs.
extern "C" {
#include "bindings/json/parse.h"

#include "bindings/json/json.h"
}

// A reader that works in place allocates nothing, but its destructor would still name `operator delete`.
#define RAPIDJSON_DELETE(pointer) static_cast<void>(pointer)
#include <rapidjson/reader.h>

// The reader's hook for passing over the plain part of a string. Its own SSE2 version lets control characters through.
template <>
template <>
inline void rapidjson::Reader::ScanCopyUnescapedString(InsituStringStream &is, InsituStringStream &os) {
  size_t size = mp_plain_span(is.src_, SIZE_MAX);
  if (os.dst_ != is.src_) {
    memmove(os.dst_, is.src_, size);
  }
  is.src_ += size;
  os.dst_ += size;
}

namespace {

// The program's own code may make tables past the Lua memory limit, so this bounds what one text can cost.
constexpr int MAX_OBJECTS = 500000;

// The reader calls these methods by name, and stops when one gives false.
class Listener : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, Listener> {
public:
  explicit Listener(struct mp_json_parse *target) : parse(target) {}

  bool Null() {
    return add(MP_NULL, 0, 0);
  }
  bool Bool(bool value) {
    return add(value ? MP_TRUE : MP_FALSE, 0, 0);
  }
  bool RawNumber(const char *text, uint32_t size, bool /*copy*/) {
    return add(MP_NUMBER, text - parse->text, size);
  }
  bool String(const char *text, uint32_t size, bool /*copy*/) {
    return add(MP_STRING, text - parse->text, size);
  }
  bool StartArray() {
    return open(MP_ARRAY);
  }
  bool EndArray(uint32_t size) {
    return close(size);
  }
  bool StartObject() {
    return ++objects > MAX_OBJECTS ? refuse("more than 500,000 objects (split the message)") : open(MP_OBJECT);
  }
  bool EndObject(uint32_t size) {
    return close(size);
  }

private:
  struct mp_json_parse *parse;
  int depth = 0, objects = 0;
  uint32_t innermost = 0; // The token of the open array or object. Until it closes, its `offset` is the next outer one.

  bool refuse(const char *reason) {
    parse->reason = reason;
    return false;
  }

  bool add(mp_json_kind kind, ptrdiff_t offset, uint32_t size) {
    mp_json_token token = {kind, static_cast<uint32_t>(offset), size};
    return mp_buffer_append(&parse->tokens, &token, sizeof token);
  }

  bool open(mp_json_kind kind) {
    if (++depth > parse->max_depth) {
      return refuse("nested more than %d deep");
    }
    uint32_t outer = innermost;
    innermost = static_cast<uint32_t>(parse->tokens.end / sizeof(mp_json_token));
    return add(kind, outer, 0);
  }

  bool close(uint32_t size) {
    mp_json_token *token = reinterpret_cast<mp_json_token *>(parse->tokens.data) + innermost;
    token->size = size;
    innermost = token->offset;
    depth--;
    return true;
  }
};

const char *explain(rapidjson::ParseErrorCode code) {
  switch (code) {
  case rapidjson::kParseErrorDocumentRootNotSingular:
    return "more text follows the value";
  case rapidjson::kParseErrorObjectMissName:
    return "a key in double quotes is expected";
  case rapidjson::kParseErrorObjectMissColon:
    return "a colon is expected";
  case rapidjson::kParseErrorObjectMissCommaOrCurlyBracket:
    return "a comma or } is expected";
  case rapidjson::kParseErrorArrayMissCommaOrSquareBracket:
    return "a comma or ] is expected";
  case rapidjson::kParseErrorStringUnicodeEscapeInvalidHex:
  case rapidjson::kParseErrorStringUnicodeSurrogateInvalid:
  case rapidjson::kParseErrorStringEscapeInvalid:
  case rapidjson::kParseErrorStringInvalidEncoding:
  case rapidjson::kParseErrorStringMissQuotationMark:
    return "a string holds a raw control character or a bad escape";
  case rapidjson::kParseErrorNumberTooBig:
    return MP_FLOAT_TOO_LARGE;
  case rapidjson::kParseErrorNumberMissFraction:
  case rapidjson::kParseErrorNumberMissExponent:
    return "a number is malformed";
  default:
    return "unexpected character";
  }
}

} // namespace

bool mp_parse_json(struct mp_json_parse *self) {
  Listener listener(self);
  rapidjson::InsituStringStream stream(self->text);
  rapidjson::ParseResult result =
      rapidjson::Reader().Parse<rapidjson::kParseInsituFlag | rapidjson::kParseNumbersAsStringsFlag>(stream, listener);
  if (result.Code() == rapidjson::kParseErrorTermination) {
    self->offset = result.Offset() - 1; // The reader has passed the bracket that was refused.
    return self->reason != nullptr;
  }
  self->offset = result.IsError() ? result.Offset() : stream.Tell();
  if (self->offset < self->size) {
    // The reader takes a NUL for the end of the text.
    self->reason = explain(result.IsError() ? result.Code() : rapidjson::kParseErrorDocumentRootNotSingular);
  } else if (result.IsError()) {
    self->reason = "unexpected end of data";
  }
  return true;
}
