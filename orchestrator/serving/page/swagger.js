// Starts Swagger UI. The Content-Security-Policy forbids the usual inline script.

// Swagger UI renders descriptions as Markdown, through innerHTML. The schema contains text from
// the training data, and the policy requires Trusted Types, so render them as plain text instead.
function createPlainTextPlugin({ React }) {
  function PlainText({ source, className = "" }) {
    // Swagger UI adds <i> tags to its own labels for a parameter's default and allowed values.
    const text = className.startsWith("parameter__") ? source.replaceAll(/<\/?i>/g, "") : source;
    const paragraph = React.createElement("p", null, text);
    return text ? React.createElement("div", { className: "renderedMarkdown" }, paragraph) : null;
  }
  return { wrapComponents: { Markdown: () => PlainText } };
}

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#swagger-ui",
  plugins: [createPlainTextPlugin],
  validatorUrl: null, // The validator badge would be loaded from swagger.io.
});
