import { hasKey, keyInUse } from "./api.js";

document.documentElement.classList.toggle("dark-mode", matchMedia("(prefers-color-scheme: dark)").matches);
const page = SwaggerUIBundle({
  dom_id: "#api",
  url: new URL("openapi.json", location).href,
  tryItOutEnabled: true,
  validatorUrl: null, // or it would ask a public service to check the description
  onComplete: () => hasKey() && page.preauthorizeApiKey("key", keyInUse()),
});
