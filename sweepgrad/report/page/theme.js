// Light or dark: as the reader's system has it, unless they choose. The colours are in page.css.

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const themeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

remember("theme", oneOf(["system", "light", "dark"]));

function applyTheme() {
  const isDark = view.theme === "system" ? systemIsDark.matches : view.theme === "dark";
  document.documentElement.classList.toggle("dark", isDark);
}
