# Each step of the engine gives one token.
name: "off"
